"""`report`: one self-contained page of charts."""
