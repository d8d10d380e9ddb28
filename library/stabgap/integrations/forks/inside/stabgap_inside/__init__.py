"""What runs inside a measured code base. It needs only Python 3.8, torch and NumPy.

It computes no metric. It sends predictions and features to stabgap's process, which does.
Neither torch nor NumPy is imported until the code base has imported torch, since a script may first
set variables that they read.
"""
