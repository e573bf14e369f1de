"""`python -m dyrelu_cuda`."""

from backends import intercepting

from dyrelu_cuda.__main__ import main


def test_reports_the_build_and_passes(capsys):
    assert main() == 0
    report = capsys.readouterr().out
    for line in (
        "torch 2.",
        "Cache folder: /",
        "GPU architectures:",
        "Instruction set:",
        "DyReLUC",
    ):
        assert line in report
    print(report)  # for the tests that run this one on another instruction set


def test_notices_wrong_kernels(capsys):
    def spoil(direction, entry, arguments):
        results = entry(*arguments)
        if direction == "forward":
            return results
        return [grad if grad is None else 1.001 * grad for grad in results]

    with intercepting(spoil):
        assert main() == 1
    assert " ok" not in capsys.readouterr().out
