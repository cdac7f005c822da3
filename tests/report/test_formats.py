import io

from iwml_jax.report.formats import Bold, format_latex, format_text, write_csv


def test_latex_escapes_cells_and_caption():
    latex = format_latex([[r"\input{x} 5%"]], "a_b ± 1")
    assert r"\textbackslash{}input\{x\} 5\%" in latex
    assert r"\caption{a\_b $\pm$ 1}" in latex


def test_csv_escapes_formulas_but_not_numbers():
    file = io.StringIO()
    write_csv(file, [["=1+1", "@a", "-3", "+", "a,b", -0.5]])
    assert file.getvalue() == "'=1+1,'@a,-3,+,\"a,b\",-0.5\n"


def test_text_aligns_columns_and_marks_bold_cells():
    text = format_text([["name", "x"], ["a", Bold("1.0")], ["[b]", "2.0"]], "Caption.")
    expected = ["name       x", "------------", "a      * 1.0", "[b]      2.0", "", "Caption."]
    assert text.splitlines() == expected
