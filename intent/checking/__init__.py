"""`intent.check`: testing the promises that a kernel makes to the compiler."""
