"""Each promise of the README has a test, and its code and commands run."""

import re
import sys

import pytest
from lab import ROOT, fixed_port, get
from manual import blocks, commands, file_name

README = (ROOT / "README.md").read_text()

# Words from each promise and each limit, with the tests that hold aproc to it.
TESTS_OF = {
    "Open jobs and requests finish": """
        test_keep_alive_clients_see_no_error_through_reloads_and_recycling
        test_no_item_is_lost_or_repeated test_an_open_job_outlasts_grace
        test_a_stop_holds_that_job_to_grace""",
    "fails to start is not deployed": """
        test_failed_reloads_give_their_cause_and_leave_the_old_code_serving
        test_code_that_a_reload_refused_never_runs_by_any_road""",
    "No worker outlives its master": """
        test_killed_master_drains_its_workers_and_the_next_waits_for_them
        test_workers_outlive_their_template_but_not_both_parents""",
    "Nothing is started twice": """
        test_of_twenty_starts_one_wins test_a_leftover_file_fools_nobody
        test_the_same_job_always_shares_one""",
    "whose event loop is blocked": """
        test_a_blocked_loop_is_shown_and_replaced test_a_job_past_its_timeout""",
    "spread evenly": "test_each_worker_gets_its_share",
    "share only what you name": """
        test_groups_with_the_same_list_share_a_template test_max_memory_leaves_out_what_is_shared""",
    "Only Linux is tested": "test_windows_gets_one_clear_line",
    "A master runs one host": """
        test_once_is_exclusive_across_hosts_even_while_it_blocks
        test_a_holder_that_is_cut_off_is_dead_before_the_other_host_takes_over""",
    "a copy of your project's old": "test_code_that_a_reload_refused_never_runs_by_any_road",
    "never looks at `ctx`": "test_a_turn_that_outlasts_grace_is_named",
    "at least once": "test_20000_items_through_stops_recycling_and_kills",
}


def section(title):
    return README.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


@pytest.mark.parametrize("title", ["What it promises", "Limits"])
def test_each_promise_and_each_limit_has_a_test(title):
    suite = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    bullets = re.findall(r"^- .*(?:\n  .*)*", section(title), re.MULTILINE)
    assert bullets
    for bullet in bullets:
        (tests,) = [tests for words, tests in TESTS_OF.items() if words in " ".join(bullet.split())]
        for name in tests.split():
            assert f"def {name}(" in suite


def test_its_figures_are_those_of_the_performance_page():
    measured = (ROOT / "docs/performance.md").read_text()
    figures = re.findall(r"\*\*([\d.,]+)", section("Speed and memory"))
    assert figures
    for figure in figures:
        assert f"| {figure} |" in measured


def test_its_first_command_runs_its_first_example(lab):
    source = blocks(README, "python")[0]
    lab.write(file_name(source), source)
    (words,) = commands(README, "console")
    master = lab.run(*words[1:])
    assert len(master.pids()) == 8
    assert master.stop() == 0


def test_its_service_and_its_host_program_run(lab):
    for source in blocks(README, "python") + blocks(README, "toml"):
        lab.write(file_name(source), source)
    outcomes, port = {}, fixed_port()
    try:
        for words in commands(README):
            outcomes[words[0]] = lab.aproc(*words, env={"PORT": str(port)}).returncode
            assert words == ["stop"] or get(port) == (200, "hello")
    finally:
        lab.aproc("stop", "--force")
    assert outcomes == dict.fromkeys(["run", "status", "reload", "scale", "stop"], 0)
    result = lab.execute([sys.executable, "host.py"])
    assert (result.returncode, result.stdout) == (0, "2432902008176640000\n2 workers\n")


def test_ci_runs_its_test_command():
    (command,) = [line for line in README.splitlines() if "pytest" in line]
    assert command in (ROOT / ".ci/run").read_text()
