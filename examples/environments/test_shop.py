from pathlib import Path

from interpose import testing

SHOP = Path(__file__).with_name("shop.py")


def test_the_right_refund_is_rewarded():
    shop = testing.Environment(SHOP, {"order": "7"})
    assert shop.say("Which order?") == "It is order 7."
    assert shop.call("refund", order_id="7").text == "done"
    assert shop.say("That is done.") is None
    assert shop.scores() == {"calls": -0.1, "solved": 1}


def test_mistakes_are_results():
    shop = testing.Environment(SHOP, {"order": "7"})
    assert shop.call("look_up", order_id="9").text == "There is no such order."
    assert shop.call("refund", order_id=7).is_error
    assert shop.reward() == -0.2
