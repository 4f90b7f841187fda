-- Who gets a slot and who gives one up. docs/fleet.md derives the bound from these constants.
-- A counter is service divided by weight. A floor follows the lowest waiting counter, and never falls.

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

-- The highest counter that may take the slot of a job with this one.
function fairness.yields_up_to(counter, weight)
  return counter - LEAD / weight
end

-- The highest counter that may pass a job with this one, for the sake of a cache.
function fairness.passed_up_to(counter, weight)
  return counter + QUANTUM / weight
end

function fairness.goes_first(a, b)
  if a.counter ~= b.counter then
    return a.counter < b.counter
  end
  return a.order < b.order
end

-- The running job with the weakest claim: background first, then the highest counter, then the newest.
function fairness.weakest(running)
  local found, found_counter
  for _, job in ipairs(running) do
    if job.background or job.turn >= TURN then
      local counter = job.background and math.huge or job.counter
      if not found or counter > found_counter or counter == found_counter and job.execution > found.execution then
        found, found_counter = job, counter
      end
    end
  end
  return found, found_counter
end

return fairness
