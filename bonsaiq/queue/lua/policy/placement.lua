-- Which worker should run a job: the one that has read most of its prompt, or one to itself if it kills workers.

local placement = {}

-- affinity.py has the same number.
placement.BLOCK_TOKENS = 16
-- A cached prefix of this many blocks is worth waiting for a busier worker, for PATIENCE times what reading it takes.
placement.WORTHWHILE_BLOCKS = 4
local PATIENCE = 4
-- How long a job is left for a worker that has a slot for it, and should therefore take it at once.
placement.DEFER_S = 0.1
-- How often the job whose turn it is may be passed by one whose prefix is cached.
placement.MAX_PASSES = 8
local DEATHS_TO_RUN_ALONE, DEATHS_TO_FAIL = 2, 3

function placement.patience_s(lost_blocks, prompt_token_s)
  return placement.DEFER_S + PATIENCE * lost_blocks * placement.BLOCK_TOKENS * prompt_token_s
end

function placement.runs_alone(job)
  return job.deaths >= DEATHS_TO_RUN_ALONE
end

function placement.must_fail(job)
  return job.deaths >= DEATHS_TO_FAIL
end

return placement
