import matplotlib
from matplotlib.image import imread

from pointattn.output import lettering
from pointattn.tasks.charts import draw_confusion


def draw(target, name):
    scores = {"classes": [name, "roof"], "confusion": [[3, 1], [0, 2]], "overall_accuracy": 83, "mean_iou": 71}
    draw_confusion(scores, target)
    return imread(target)


def test_a_name_is_not_passed_to_tex_whatever_the_users_settings(tmp_path):
    expected = draw(tmp_path / "a.png", r"$\nonsense$")
    with matplotlib.rc_context({"text.usetex": True}):
        assert (draw(tmp_path / "b.png", r"$\nonsense$") == expected).all()


def test_a_letter_that_the_font_lacks_comes_from_an_installed_one(tmp_path, monkeypatch, recwarn, caplog):
    monkeypatch.setattr(lettering, "_WIDE_FONTS", ("No Such Font", "STIXGeneral"))  # matplotlib brings the second
    draw(tmp_path / "a.png", "\N{CIRCLED LATIN CAPITAL LETTER A}")
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]
    assert "No Such Font" not in caplog.text
