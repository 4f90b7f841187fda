-- What a draining worker cannot leave to others.

local fleet, own, store = require('lib.fleet'), require('lib.keys').own, require('lib.store')

local draining = {}

-- The largest ready context of the worker's own version and of its successor, and whether another has taken its name.
function draining.outlook(worker)
  local model, successor, superseded = store.record('models', worker.model), nil, false
  if model then
    successor, superseded = fleet.successor(model, store.records('models'))
    -- After a rollback to the first release, whose workers are on no `ready` list.
    superseded = superseded or (redis.call('HGET', own('latest'), model.name) or worker.model) ~= worker.model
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

-- Some of the queued jobs that must run here: those that have begun, or else those that have not.
function draining.queued_ids(outlook, worker, begun, limit)
  local above = begun and outlook.peer_context
    or outlook.superseded and math.max(outlook.peer_context, outlook.successor_context)
  return above and redis.call('ZRANGEBYSCORE', own(begun and 'resumable' or 'unstarted', worker.model), '(' .. above,
    worker.context_limit, 'LIMIT', 0, limit) or {}
end

return draining
