"""The fairness policy as pure functions, with no queue around them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bonsaiq.queue.bundle import bundle
from tests.support.lua import call_lua, run_lua
from tests.support.redis_server import RedisServer

LEAD, MOST_OWED, TURN, QUANTUM = 64, 256, 8, 256

# One slot and tenants that always have work, a reply token at a time. Gives who was served at each step.
ONE_SLOT = """
local fairness = require('policy.fairness')
return function(args)
  local accounts, users, served, running = {}, {}, {}, nil
  local function standing(index)
    local tenant = args.tenants[index]
    return {
      index = index, account = tenant.account, weight = tenant.weight, counter = accounts[tenant.account] or 0,
      user_counter = users[index] or 0, background = false, turn = 0, execution = '',
    }
  end
  running = standing(1)
  for step = 1, args.steps do
    local index, turn, waiting = running.index, running.turn + 1, {}
    accounts[running.account] = fairness.charged(running.counter, 0, running.weight, 0, 1)
    users[index], served[step] = fairness.charged(running.user_counter, 0, 1, 0, 1), index - 1
    running = standing(index)
    running.turn = turn
    for other = 1, #args.tenants do
      waiting[other] = standing(other)
    end
    for _, contender in ipairs(fairness.rank(waiting)) do
      if fairness.victim({ running }, contender) then
        running = contender
        break
      end
    end
  end
  return served
end
"""


@pytest.fixture(scope="module")
def client():
    with RedisServer() as server:
        yield server.client


def standing(account="ann", counter=0, user_counter=0, **fields):
    defaults = {"weight": 1, "user_floor": 0, "background": False, "turn": TURN, "execution": "1"}
    return {"account": account, "counter": counter, "user_counter": user_counter} | defaults | fields


def fairness(client, function, *arguments):
    return call_lua(client, "policy.fairness", function, *arguments)


@pytest.mark.parametrize("module", ["fairness", "limits", "placement"])
def test_the_policy_knows_nothing_of_redis(module):
    assert "redis." not in bundle(f"return require('policy.{module}')")


@pytest.mark.parametrize("weight", [0.5, 1, 4])
def test_idling_earns_a_bounded_credit_and_service_is_divided_by_weight(client, weight):
    assert fairness(client, "counter", 0, 1000, weight) == 1000 - LEAD / weight
    assert fairness(client, "counter", 2000, 1000, weight) == 2000
    assert fairness(client, "charged", 2000, 1000, weight, 10, 3) == 2000 + 16 / weight
    assert fairness(client, "charged", 0, 1000, weight, 10, 3) == 1000 + (16 - MOST_OWED) / weight


@pytest.mark.parametrize(
    ("running", "contender", "yields"),
    [
        (standing(counter=LEAD), standing("bob"), True),
        (standing(counter=LEAD - 1), standing("bob"), False),
        (standing(counter=LEAD / 4, weight=4), standing("bob"), True),
        (standing(counter=9999, turn=TURN - 1), standing("bob"), False),
        (standing(turn=0, background=True), standing("bob", 9999), True),
        (standing(user_counter=LEAD), standing(), True),
        (standing(user_counter=LEAD - 1), standing(), False),
        (standing(user_counter=9999), standing("bob"), False),
    ],
)
def test_when_a_job_yields(client, running, contender, yields):
    assert (fairness(client, "victim", [running], contender) is not None) == yields


def test_the_victim_is_background_then_the_most_served_account_then_its_most_served_user_then_the_newest(client):
    weakest_first = [
        standing("dan", 0, background=True),
        standing("ann", 900, 500, execution="1"),
        standing("ann", 900, 100, execution="3"),
        standing("ann", 900, 100, execution="2"),
        standing("bob", 800, 9999, execution="9"),
    ]
    for first in range(len(weakest_first)):
        for running in (weakest_first[first:], weakest_first[first:][::-1]):
            assert fairness(client, "victim", running, standing("cat")) == weakest_first[first]


def test_contenders_rank_by_account_then_by_user_and_equals_keep_their_order(client):
    given = [standing("web", 5, 9), standing("zed", 1, 99), standing("ann", 5, 0), standing("web", 5, 2)]
    assert fairness(client, "rank", given) == [given[index] for index in (1, 3, 0, 2)]


@pytest.mark.parametrize(
    ("other", "passes"),
    [
        (standing("bob", QUANTUM / 2), True),
        (standing("bob", QUANTUM / 2 + 1), False),
        (standing("bob", 0, QUANTUM + 1), False),
        (standing("ann", 0, QUANTUM), True),
        (standing("ann", 0, QUANTUM + 1), False),
    ],
)
def test_a_cached_job_passes_only_within_the_quantum_among_accounts_and_among_users(client, other, passes):
    assert fairness(client, "may_pass", other, standing(weight=2)) == passes


@settings(max_examples=20)
@given(accounts=st.lists(st.tuples(st.sampled_from([0.5, 1, 3]), st.integers(1, 4)), min_size=2, max_size=3))
def test_accounts_get_their_weights_whatever_their_users_and_users_get_equal_parts(client, accounts):
    tenants = [
        {"account": name, "weight": weight} for name, (weight, users) in enumerate(accounts) for _ in range(users)
    ]
    served = run_lua(client, ONE_SLOT, {"tenants": tenants, "steps": 2000})
    service = [[2 * served.count(i) for i, t in enumerate(tenants) if t["account"] == name] for name in range(3)]
    shares = [sum(users) / weight for users, (weight, _) in zip(service, accounts, strict=False)]
    assert max(shares) - min(shares) <= (LEAD + 2 * TURN) / min(weight for weight, _ in accounts)
    assert all(max(users) - min(users) <= LEAD + 2 * TURN for users in service if users)


@pytest.mark.parametrize(
    ("overdrawn_s", "can_park", "action"),
    [(0, True, None), (1, True, "park"), (10, False, None), (11, False, "requeue")],
)
def test_a_job_over_its_rate_is_parked_or_else_requeued_a_little_later(client, overdrawn_s, can_park, action):
    assert call_lua(client, "policy.limits", "pause", overdrawn_s, can_park) == action
