from kbgate.cli import output


def capture_progress(capsys, step_counts):
    with output._log_progress("Counting", 10) as advance:
        for step_count in step_counts:
            advance(step_count)
    return capsys.readouterr().err


def test_progress_without_tty_prints_complete_lines(capsys, monkeypatch):
    monkeypatch.setattr(output, "PROGRESS_LOG_INTERVAL_SECONDS", 0)
    stderr = capture_progress(capsys, [2, 3])
    assert "\r" not in stderr
    assert [line.partition(" [")[0] for line in stderr.split("\n")] == [
        "Counting:  20% 2/10",
        "Counting:  50% 5/10",
        "",
    ]


def test_progress_prints_nothing_before_first_interval(capsys):
    assert capture_progress(capsys, [10]) == ""
