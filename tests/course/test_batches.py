"""Batches add up to a class, and no run loses a mark."""

import os
import shutil
import time

import pytest
from course_helpers import FILE, contents, handed_in, marks, put, with_cell

from tools.course import kernel

ADA = {f"ada/{FILE}": handed_in("ada")}
WORSE = {f"ada/{FILE}": with_cell(handed_in("ada"), "del raw", before="check-q1")}


def test_a_late_batch_joins_the_class_and_collects_its_manual_marks(course):
    course.grade(ADA)
    course.mark("ada", "Name the units.")
    rows = course.grade({f"bo/{FILE}": handed_in("bo")}, "late")
    assert [(row["automatic"], row["total"]) for row in rows.values()] == [
        ("12", "16.5"),
        ("12", ""),
    ]
    assert "Name the units." in course.feedback("ada")
    assert course.table("upload.csv") == [{"student": "ada", course.name: "16.5"}]


def test_grading_again_runs_nothing_and_keeps_what_was_typed(course, monkeypatch):
    course.grade(ADA)
    course.mark("ada")
    with open(course.output / "grades.csv", "a") as table:
        table.write("typed in the wrong place")
    monkeypatch.setattr(kernel, "run", None)
    assert course.grade({})["ada"]["total"] == course.collect()["ada"]["total"] == "16.5"
    (kept,) = (course.folder / "replaced").rglob("grades-*.csv")
    assert kept.read_text("utf-8").endswith("typed in the wrong place")


@pytest.mark.parametrize(
    "files", [{}, {"ada/essay.txt": "?"}, {"ada/3-iptw.ipynb": handed_in("ada", "3-iptw")}]
)
def test_a_run_that_grades_nobody_fails_and_changes_nothing(course, files, capsys):
    course.grade(ADA)
    before = contents(course.folder)
    with pytest.raises(SystemExit, match="1"):
        course.grade(files, "late")
    assert contents(course.folder) == before and "nothing has changed" in capsys.readouterr().err


def test_a_grader_that_cannot_start_kernels_changes_no_mark(course, monkeypatch):
    course.grade(ADA)
    monkeypatch.setattr(kernel, "run", None)
    with pytest.raises(SystemExit, match="1"):
        course.grade(WORSE, "late")
    assert course.collect()["ada"]["automatic"] == "12"


def test_a_resubmission_replaces_the_feedback_and_flags_the_sheet(course):
    course.grade(ADA)
    course.mark("ada")
    sheet = (course.output / "marks/ada.toml").read_bytes()
    row = course.grade(WORSE, "late")["ada"]
    assert (row["automatic"], row["manual"]) == ("10", "4.5")
    assert "changed after its marking sheet" in row["problems"]
    assert "automatic 10/12" in course.feedback("ada")
    assert (course.output / "marks/ada.toml").read_bytes() == sheet
    # Grading the first batch again must not bring the first version back.
    assert course.grade({})["ada"]["automatic"] == "10"


def test_a_later_submission_with_no_notebook_leaves_the_marks(course):
    course.grade(ADA)
    rows = course.grade({"ada/essay.txt": "?", f"bo/{FILE}": handed_in("bo")}, "late")
    assert marks(rows["ada"]) == "23232" and "for earlier work" in rows["ada"]["problems"]
    assert "for earlier work" in course.feedback("ada")


def test_an_old_download_cannot_undo_a_new_one_that_was_saved_over_it(course, capsys):
    course.grade(WORSE, "submissions.zip")
    assert course.grade(ADA, "submissions.zip")["ada"]["automatic"] == "12"
    for batch in ("submissions.zip", "old.zip"):
        assert course.grade(WORSE, batch)["ada"]["automatic"] == "12"
    record = course.output / "records/ada.json"
    assert f"delete {record} and grade again" in capsys.readouterr().out
    record.unlink()
    assert course.grade(WORSE, "old.zip")["ada"]["automatic"] == "10"


@pytest.mark.parametrize(("hours", "earned"), [(72, "12"), (12, "10")])
def test_batches_graded_out_of_order_go_by_their_dates(course, hours, earned):
    course.grade(ADA, "late")
    then = time.time() - 3600 * hours
    os.utime(put(course.root / "in", WORSE) / f"ada/{FILE}", (then, then))
    assert course.grade({})["ada"]["automatic"] == earned


def test_an_empty_first_submission_is_not_taken_for_the_latest(course):
    course.grade({"ada/essay.txt": "?", f"bo/{FILE}": handed_in("bo")})
    course.grade(ADA, "late")
    row = course.grade({})["ada"]
    assert (row["automatic"], row["problems"]) == ("12", "")


def test_a_sheet_overrules_an_automatic_mark_and_its_hint(course):
    course.grade(WORSE)
    assert "`raw`" in course.feedback("ada")
    with open(course.output / "marks/ada.toml", "a") as sheet:
        sheet.write("[q1]\nmark = 1.5\ncomment = 'Right, but deleted.'\n")
    assert course.collect()["ada"]["automatic"] == course.grade({})["ada"]["automatic"] == "11.5"
    assert "`raw`" not in course.feedback("ada") and "but deleted" in course.feedback("ada")
    assert "still overrules the new q1" in course.grade(ADA, "late")["ada"]["problems"]


def test_emailed_work_in_a_folder_named_as_moodles_replaces_the_row(course):
    path = f"Ada King_1_assignsubmission_file/{FILE}"
    course.grade({path: handed_in("ada", solved=())}, "moodle.zip")
    rows = course.grade({path: handed_in("ada")}, "email")
    assert [row["automatic"] for row in rows.values()] == ["12"]


def test_a_student_with_a_full_stop_for_a_name_is_graded(course):
    files = {f". Ada_1_assignsubmission_file/{FILE}": handed_in("ada"), "._clutter": "?"}
    (row,) = course.grade(files, "moodle.zip").values()
    assert (row["name"], row["automatic"]) == (". Ada", "12")


def test_correcting_a_folders_name_withdraws_its_feedback_and_keeps_its_sheet(course):
    assert marks(course.grade({f"adda/{FILE}": handed_in("ada")})["adda"]) == "00000"
    course.mark("adda")
    shutil.move(course.root / "in/adda", course.root / "in/ada")
    assert {label: row["total"] for label, row in course.grade({}).items()} == {"ada": "16.5"}
    assert not list(course.output.rglob("adda.*"))


def test_a_late_copy_does_not_displace_the_original(course):
    course.grade(ADA)
    shutil.move(course.root / "in/ada", course.root / "in/bo")
    assert {label: marks(row) for label, row in course.grade({}).items()} == {
        "ada": "23232",
        "bo": "00000",
    }


def test_deleting_a_record_withdraws_its_row_and_its_feedback(course, capsys):
    course.grade(ADA | {f"bo/{FILE}": handed_in("bo")})
    course.mark("bo")
    (course.output / "records/bo.json").unlink()
    assert list(course.collect()) == ["ada"]
    assert [path.name for path in course.output.rglob("bo.*")] == ["bo.toml"]
    assert "bo.toml holds marks, but has no row" in capsys.readouterr().out
    assert list((course.folder / "replaced").rglob("bo-*.txt"))
