"""DQN, fitted Q iteration and approximate policy iteration."""
