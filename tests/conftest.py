"""Options and guards that hold for every test."""


def pytest_addoption(parser):
    parser.addoption(
        "--aarch64",
        action="store_true",
        help="also run the kernels on AArch64, under qemu-user",
    )
