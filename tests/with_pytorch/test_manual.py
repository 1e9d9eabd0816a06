from test_docs import assert_documented


def test_every_public_name_has_a_docstring_and_is_in_the_reference():
    assert_documented("intent.torch")
