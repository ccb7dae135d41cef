import pytest

from mcjax.cli import main


def test_blackjack_prints_the_policy_its_value_and_the_speed(capsys):
    assert main(["train", "Blackjack", "--episodes", "4e6"]) == 0
    output = capsys.readouterr().out
    assert "Usable ace" in output
    assert "exact optimum               -0.0431131" in output
    assert "million steps/s" in output
    value = float(output.split("exact value of this policy")[1].split()[0])
    assert -0.046 < value <= -0.0431131


def test_a_gymnasium_id_is_discounted_by_default(capsys):
    assert main(["train", "FrozenLake-v1", "--algorithm", "on-policy", "--episodes", "1000"]) == 0
    assert "0.542026  (discount 0.99)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["blakjack"], "choose from blackjack"),
        (["Nothing-v0"], "Nothing"),
        (["Blackjack-v1"], "Blackjack"),
        (["grid", "--discount", "1.5"], "discount is 1.5"),
        (["grid", "--episodes", "0"], "num_episodes"),
        (["grid", "--seed", str(2**32)], "--seed is 4,294,967,296, above the limit"),
        (["grid", "--seed", str(10**23)], "above the limit"),
        (["grid", "--seed", "-1"], "--seed must be"),
        (["grid", "--epsilon", "0.1"], "--epsilon needs"),
    ],
)
def test_bad_arguments_give_one_line_and_status_1(arguments, message, capsys):
    assert main(["train", *arguments]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1
