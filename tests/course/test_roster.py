"""A roster, however it was saved, ties names to IDs and shows who is missing."""

# ruff: noqa: E501
import pytest
from course_helpers import FILE, NAME, handed_in, marks, put

from tools.course import roster
from tools.course.files import CourseError

PLAIN = "Student ID,Name\n007,Ada Lovelace\nb2,Bo Núñez\n"
WORKSHEET = """Identifier,Full name,ID number,Email address,Status,Grade
Participant 11,Ada Lovelace,007,ada@example.org,Submitted,
Participant 12,Bo Núñez,b2,bo@example.org,No submission,
"""
GRADEBOOK = """Student,ID,SIS User ID,SIS Login ID,Section,Homework (9)
    Points Possible,,,,,20.00
"Lovelace, Ada",11,007,alovelace,A,
"Núñez, Bo",12,b2,bnunez,A,
"Student, Test",13,,0a1b2c,A,
"""


def spreadsheet(rows):
    """The least that makes an OpenDocument spreadsheet."""

    def cell(value):
        kind = f'"float" office:value="{value}"' if isinstance(value, int) else '"string"'
        return f"<table:table-cell office:value-type={kind}><text:p>{value}</text:p></table:table-cell>"

    body = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    return {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<table:table table:name="Class">{body}</table:table>',
    }


def read(folder, content, name="roster.csv", typed=()):
    return roster.read(put(folder, {name: content}) / name, typed)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-16"),
        PLAIN.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        PLAIN.replace(",", "\t").replace("\n", "\r").encode("utf-8-sig"),
        "Causal inference, autumn\n\n" + PLAIN + ",\n,\n",
        PLAIN + PLAIN,
        PLAIN.replace("007", "'007"),
        PLAIN.replace("007", '="007"'),
        PLAIN.replace("007", "7"),
        PLAIN.replace("007", "7.0"),
        "Surname; First name ;student_id\nLovelace;Ada; 007 \nNunez;Bo;B2\n",
        "Name,Surname,ID\nAda,Lovelace,007\nBo,Núñez,b2\n",
        WORKSHEET,
        GRADEBOOK,
        spreadsheet([["Class list"], ["ID", "Name"], [7, "Ada Lovelace"], ["b2", "Bo Núñez"]]),
    ],
    ids=lambda content: repr(content)[:30],
)
def test_any_form_gives_the_same_class(tmp_path, content):
    found = read(tmp_path, content, "roster.ods" if isinstance(content, dict) else "roster.csv")
    assert len(found.people) == 2 and found.left_out == []
    for student, names in {"007": ["Ada Lovelace", "lovelaceada"], "b2": ["núñezbo"]}.items():
        for name in names:
            assert found.known_as(name, "folder", "") == [found.with_id(student)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("007,Ada\n", 'head their IDs "Student ID"'),
        ("", 'head their IDs "Student ID"'),
        (PLAIN + "1.23457E+11,Cy\n", r"row 4 .* 1.23457E\+11, which a spreadsheet took"),
        (PLAIN + "B2,Cy\n", "row 4 .* to a second person"),
        (PLAIN + "c3,Young, Cy\n", "row 4 .* more cells"),
    ],
)
def test_a_roster_in_doubt_is_refused_by_row(tmp_path, content, message):
    with pytest.raises(CourseError, match=message):
        read(tmp_path, content)


def test_of_two_kinds_of_id_the_one_that_students_typed_is_used(tmp_path):
    found = read(tmp_path, GRADEBOOK, typed=["ALovelace"])
    assert [person.student for person in found.people] == ["alovelace", "bnunez"]


def test_the_roster_catches_a_copier_and_lists_the_missing(course, capsys):
    put(course.folder, {"roster.csv": PLAIN.replace("007", "7") + "c3,Cy Young\n,Di Prince\n"})
    names = {"Ada Lovelace_1": "007", "Bo Nunez_2": "007", "Eve Hill_3": "e5"}
    rows = course.grade(
        {f"{k}_assignsubmission_file/{FILE}": handed_in(v) for k, v in names.items()}
    )
    assert [(row["student"], marks(row)) for row in rows.values()] == [
        ("'007", "23232"),
        ("'b2", "00000"),
        ("'e5", "23232"),
        ("'c3", ""),
    ]
    assert "found '007', expected 'b2'" in course.feedback("Bo Nunez_2")
    assert rows["Eve Hill_3"]["problems"] == "the ID 'e5' is not on the roster"
    screen = capsys.readouterr().out
    assert "Nothing from 'c3' 'Cy Young'" in screen and "gives 'Di Prince' no ID" in screen


def test_a_roster_added_after_grading_holds_back_what_it_contradicts(course):
    names = ["Ada Lovelace_1", "Bo Nunez_2"]
    course.grade({f"{name}_assignsubmission_file/{FILE}": handed_in("007") for name in names})
    for name in names:
        course.mark(name)
    put(course.folder, {"roster.csv": PLAIN})
    rows = course.collect()
    assert list(rows) == names and "in no upload" in rows["Bo Nunez_2"]["problems"]
    assert [row["Grade"] for row in course.table("upload-moodle.csv")] == ["16.5"]
    course.grade({})
    assert [row["Grade"] for row in course.table("upload-moodle.csv")] == ["16.5", "4.5"]


@pytest.mark.parametrize(
    ("typed", "ids"),
    [
        (["00412", "12345"], ["00412", "00555", "12345", "b2"]),
        (["12345"], ["412", "555", "12345", "b2"]),
        (["0412", "555"], ["412", "555", "12345", "b2"]),
    ],
)
def test_dropped_zeros_come_back_only_where_the_typed_ids_agree(tmp_path, typed, ids):
    found = read(tmp_path, "ID,Name\n412,Ada\n555,Bo\n12345,Cy\nb2,Di", typed=typed)
    assert [person.student for person in found.people] == ids


def test_namesakes_are_told_apart_by_their_ids(course):
    put(course.folder, {"roster.csv": "ID,Name\n1,Li Wei\n2,Li Wei\n3,Li Wei"})
    rows = course.grade({f"weili_{n}_99_{FILE}": handed_in(n) for n in ("2", "9")})
    assert (rows["weili_2"]["student"], marks(rows["weili_2"])) == ("'2", "23232")
    assert "3 people on the roster have this name" in rows["weili_9"]["problems"]


def test_work_sent_by_email_replaces_the_platforms_and_reaches_its_upload(course):
    path = put(course.root, {"export.csv": GRADEBOOK}) / "export.csv"
    blank = {f"kingada_11_100_{FILE}": handed_in("007", solved=())}
    assert course.grade(blank, "in", "--roster", str(path))["kingada_11"]["name"] == "Lovelace, Ada"
    course.mark("kingada_11")
    rows = course.grade({f"007/{FILE}": handed_in("007")}, "email", "--roster", str(path))
    assert {label: row["total"] for label, row in rows.items()} == {"007": "16.5", "b2": ""}
    row = course.table("upload-canvas.csv")[-1]
    assert (row["ID"], row[NAME]) == ("11", "16.5")
    assert course.grade({}, "in", "--roster", str(path))["007"]["total"] == "16.5"
