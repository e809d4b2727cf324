"""b"""


def configure(p):
    pass


run = None
