"""Every use of a private PyTorch API, with a file for each subject.

A private name is imported inside the function that needs it. If a release removes it, only that function fails, and
with it one pass. What runs outside any pass does without the name, and says so through `tolerated`.
"""
