"""The forms in which releases have stored things."""
