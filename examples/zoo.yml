# python -m rl_zoo3.train --algo dqn --env CartPole-v1 -c examples/zoo.yml -tb runs
CartPole-v1:
  n_timesteps: 20000
  policy: MlpPolicy
  learning_rate: 0.001
  learning_starts: 200
  target_update_interval: 250
  callback:
    - interference_sb3.InterferenceCallback:
        blocks: layers
        reservoir_size: 1e4
