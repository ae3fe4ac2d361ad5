# What wrk adds to Lua 5.1, as far as the benchmark uses it.
base: lua51
globals:
  wrk.format: { args: [{ type: string }, { type: string }, { type: table }, { type: any, required: false }] }
  init: { property: full-write }
  request: { property: full-write }
