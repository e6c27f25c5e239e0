from tests.release.interface import REFERENCE, offered, promised, reference

REMEDY = "run `python -m tests.release.interface`"


def test_nothing_that_a_release_offered_has_gone():
    assert not promised() - offered()


def test_all_that_is_offered_is_on_record():
    assert not offered() - promised(), REMEDY


def test_the_option_reference_is_current():
    assert REFERENCE.read_text(encoding="utf-8") == reference(), REMEDY
