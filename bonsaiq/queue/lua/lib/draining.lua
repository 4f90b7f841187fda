-- What a draining worker cannot leave to others.

local fleet, store = require('lib.fleet'), require('lib.store')

local draining = {}

-- The largest ready context of the worker's own version and of its successor, and whether another has taken its name.
function draining.outlook(worker)
  local model, successor, superseded = store.record('models', worker.model), nil, false
  if model then
    successor, superseded = fleet.successor(model, store.records('models'))
  end
  return {
    peer_context = fleet.ready_context(worker.model) or -1, successor_context = successor and successor.context or -1,
    superseded = superseded,
  }
end

-- Whether the job would wait in vain once this worker has gone. A reply that has begun can end on no other version,
-- and a new version may read prompts differently. `outlook` is nil for a worker that is not draining.
function draining.must_run(outlook, job)
  return outlook and job.need > outlook.peer_context
    and (job.tokens > 0 or outlook.superseded and job.need > outlook.successor_context)
end

return draining
