"""Every run has all the tests and all the examples."""


def is_long(test):
    return test


def examples(count):
    return count
