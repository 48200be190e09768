"""Every use of a private PyTorch API, with a file for each subject."""
