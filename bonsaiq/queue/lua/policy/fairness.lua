-- Who gets a slot and who gives one up. docs/fleet.md derives the bound from these constants.
--
-- The same rule holds twice: between accounts, and between the users of one account, who have a weight of 1. A counter
-- is service divided by weight. A floor follows the lowest waiting counter, and never falls.
-- A standing is { account, weight, counter, user_counter, user_floor }.

local fairness = {}

local PROMPT_COST, REPLY_COST = 1, 2
-- A job yields once its tenant has had this much more service than one that waits.
local LEAD = 64
-- Others overshoot that lead before they are stopped. A tenant that runs and queues nothing is owed up to this much.
local MOST_OWED = 256
-- Tokens that a job runs before it can be made to yield again.
local TURN = 8
-- A job whose prefix is cached may pass the job whose turn it is, if its tenant's counter is at most this much higher.
local QUANTUM = 256

-- Idling earns no credit beyond LEAD, which is just enough to be served at once.
function fairness.counter(stored, floor, weight)
  return math.max(stored, floor - LEAD / weight)
end

function fairness.charged(stored, floor, weight, prompt_tokens, reply_tokens)
  local service = PROMPT_COST * prompt_tokens + REPLY_COST * reply_tokens
  return math.max(stored, floor - MOST_OWED / weight) + service / weight
end

-- Sorts standings, lowest first. Equal ones keep their order.
function fairness.rank(standings)
  local position, account_position = {}, {}
  for i, standing in ipairs(standings) do
    position[standing], account_position[standing.account] = i, account_position[standing.account] or i
  end
  table.sort(standings, function(a, b)
    if a.counter ~= b.counter then
      return a.counter < b.counter
    elseif a.account ~= b.account then
      return account_position[a.account] < account_position[b.account]
    elseif a.user_counter ~= b.user_counter then
      return a.user_counter < b.user_counter
    end
    return position[a] < position[b]
  end)
  return standings
end

-- Whether `other` may go before `first` for the sake of a cache.
function fairness.may_pass(other, first)
  if other.account == first.account then
    return other.user_counter <= first.user_counter + QUANTUM
  end
  return other.counter <= first.counter + QUANTUM / first.weight and other.user_counter <= other.user_floor + QUANTUM
end

-- `running` is the standing of a job in a slot, with its `background`, `turn` and `execution`. Gives the highest
-- counter of another account that may take the slot, and that of another user of its own; nil if nobody may yet.
function fairness.yields_up_to(running)
  if running.background then
    return math.huge, math.huge
  elseif running.turn >= TURN then
    return running.counter - LEAD / running.weight, running.user_counter - LEAD
  end
end

local function is_weaker(a, b)
  if a.background ~= b.background then
    return a.background
  elseif not a.background and a.counter ~= b.counter then
    return a.counter > b.counter
  elseif not a.background and a.account == b.account and a.user_counter ~= b.user_counter then
    return a.user_counter > b.user_counter
  end
  return a.execution > b.execution
end

-- Of the running jobs that yield to an interactive contender, the one with the weakest claim: background first, then
-- the highest counter, then the newest.
function fairness.victim(running, contender)
  local found
  for _, job in ipairs(running) do
    local counter, user_counter = fairness.yields_up_to(job)
    local is_sibling = job.account == contender.account
    if counter and (is_sibling and contender.user_counter <= user_counter or contender.counter <= counter)
      and (not found or is_weaker(job, found)) then
      found = job
    end
  end
  return found
end

return fairness
