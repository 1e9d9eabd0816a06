class Gradient:
    pass
