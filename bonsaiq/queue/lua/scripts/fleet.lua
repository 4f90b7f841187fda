-- Models and workers, which is all that routing needs; with `whole`, also their totals and slots.

local parts, store, transitions = require('lib.parts'), require('lib.store'), require('lib.transitions')
local unread = require('lib.unread')
local call, own = redis.call, require('lib.keys').own

return function(args)
  local models, workers = store.records('models'), store.records('workers')
  for _, model in ipairs(models) do
    model.jobs = call('SCARD', own('live', model.fingerprint))
    model.latest = call('HGET', own('latest'), model.name) == model.fingerprint
    model.offer = call('GET', own('offer', model.fingerprint)) or nil
    model.unread = unread.total(model.fingerprint)
    model.totals = args.whole and call('HGETALL', own('totals', model.name)) or nil
  end
  for _, worker in ipairs(args.whole and workers or {}) do
    worker.running, worker.parked, worker.helping = 0, 0, parts.is_helping(worker)
    for _, job in ipairs(transitions.held_jobs(worker.name)) do
      local state = job.parked and 'parked' or 'running'
      worker[state] = worker[state] + 1
    end
  end
  return { models = models, workers = workers }
end
