import operator_table
from harness import run_python


def test_the_table_in_the_docs_is_current():
    # In a new process, whose registry has none of the converters that other tests add.
    assert run_python(operator_table.__file__) == operator_table.PAGE.read_text(), "run `make operators`"
