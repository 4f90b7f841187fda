-- Notes the prefixes after block `after` for the worker that holds a job. Returns where to go on, or false at the end.

local affinity, jobs, store = require('lib.affinity'), require('lib.jobs'), require('lib.store')

return function(args)
  store.write_even_if_full()
  local job, worker = jobs.load(args.id), store.record('workers', args.worker)
  return job and worker and job.execution == args.execution and affinity.note_warm(worker, job, args.after) or false
end
