-- For each of `models`, whether a worker would find work; and what each listed worker holds. It writes nothing, since a
-- supervisor asks many times a second.

local fleet, store = require('lib.fleet'), require('lib.store')
local call, own = redis.call, require('lib.keys').own

local function any(key, least, most)
  return call('ZCOUNT', key, least, most) > 0
end

-- Jobs that upkeep moves, shrinks or fails once the model has a worker.
local function has_stranded_jobs(model, known)
  for _, other in ipairs(known) do
    local fingerprint = other.fingerprint
    if other.name == model.name and not fleet.ready_context(fingerprint) then
      local is_other, context = fingerprint ~= model.fingerprint, model.context_limit
      local can_move = fleet.may_succeed(model, other)
      if can_move and any(own('flexible', fingerprint), '(' .. context, '+inf')
        or is_other and can_move and any(own('unstarted', fingerprint), '-inf', context)
        or is_other and call('EXISTS', own(model.replaces == fingerprint and 'live' or 'awaited', fingerprint)) == 1
      then
        return true
      end
    end
  end
  return false
end

return function(args)
  local known, models, workers = store.records('models'), {}, store.records('workers')
  for i, model in ipairs(args.models) do
    local ended = call('HMGET', own('totals', model.name), 'finished', 'failed', 'canceled')
    models[i] = {
      -- `least` leaves out tenants that are over a limit.
      interactive = any(own('least', model.fingerprint), '-inf', model.context_limit),
      other = any(own('least', model.fingerprint, 'background'), '-inf', model.context_limit)
        or has_stranded_jobs(model, known),
      ended = store.count(ended[1]) + store.count(ended[2]) + store.count(ended[3]),
    }
  end
  for _, worker in ipairs(workers) do
    worker.holds_jobs = call('EXISTS', own('held', worker.name)) == 1
    worker.task = (store.record('models', worker.model) or {}).task
  end
  return { models = models, workers = workers }
end
