-- Gives an attachment that was just written the lifetime of its job, or drops it if that is gone or has not ended.

local store, transitions = require('lib.store'), require('lib.transitions')
local call, own = redis.call, require('lib.keys').own

return function(args)
  store.write_even_if_full()
  local job = transitions.tenants_job(args.tenant, args.id)
  return call('PEXPIRE', own('attachment', args.tenant, args.id), job and job.ended and call('PTTL', job.key) or 0)
end
