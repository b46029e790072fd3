"""The options that docs/install.md describes. pytest looks here before it knows which tests to run."""

DEVICES = ("cpu", "cuda", "cuda-emulated")


def pytest_addoption(parser):
    parser.addoption("--device", action="append", choices=DEVICES, help="run only on this device; repeatable")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--sample", type=int, metavar="N", help="run a seeded sample of N tests")
    parser.addoption("--graphs", type=int, default=40, metavar="N", help="try N random graphs")
