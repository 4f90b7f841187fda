-- Cancels a batch of the jobs that were queued with an API key.

local store, transitions = require('lib.store'), require('lib.transitions')
local own = require('lib.keys').own

return function(args)
  store.write_even_if_full()
  local set = own('keyed', args.key_id)
  local _, canceled = transitions.fail_batch(set, 'canceled', "The job's API key was revoked.")
  return { canceled = canceled, unfinished = redis.call('EXISTS', set) == 1 }
end
