"""Whether the summary finds what went wrong, names its cause, and gives advice that helps.

Runs are kept in runs/findings, or in the folder that FINDINGS_FOLDER names, and not repeated.
docs/evidence/findings.md has the method and the results.
"""
