//! The flags, each as a [`Spec`](super::Spec).

/// The flag, its opposite, the default, and the help.
#[rustfmt::skip]
pub const SWITCHES: [(&str, &str, bool, &str); 14] = [
    ("--slots LLAMA_ARG_ENDPOINT_SLOTS", "--no-slots", true, "Serve GET /slots [default: on]"),
    ("--ui --webui LLAMA_ARG_UI", "--no-ui --no-webui", true, "Serve the page at / [default: on]"),
    ("--metrics LLAMA_ARG_ENDPOINT_METRICS", "--no-metrics", false, "Serve /metrics"),
    ("--props LLAMA_ARG_ENDPOINT_PROPS", "--no-props", false, "Serve POST /props"),
    ("--cache-prompt LLAMA_ARG_CACHE_PROMPT", "--no-cache-prompt", true, "Reuse cached prompts [default: on]"),
    ("--context-shift LLAMA_ARG_CONTEXT_SHIFT", "--no-context-shift", false, "Drop old tokens from a full context and go on"),
    ("--special -sp", "--no-special", false, "Show control tokens in replies"),
    ("--spm-infill", "--no-spm-infill", false, "Put the suffix before the prefix in /infill"),
    ("--prefill-assistant LLAMA_ARG_PREFILL_ASSISTANT", "--no-prefill-assistant", true, "Continue a last message by the assistant [default: on]"),
    ("--skip-chat-parsing LLAMA_ARG_SKIP_CHAT_PARSING", "--no-skip-chat-parsing", false, "Leave reasoning and tool calls in the text"),
    ("--reasoning-preserve LLAMA_ARG_REASONING_PRESERVE", "--no-reasoning-preserve", true, "Ask the template to keep earlier turns' reasoning [default: on]"),
    ("--cors-credentials LLAMA_ARG_CORS_CREDENTIALS", "--no-cors-credentials", true, "Let pages send credentials [default: on]"),
    ("--models-autoload LLAMA_ARG_MODELS_AUTOLOAD", "--no-models-autoload", true, "Load the model that a request names [default: on]"),
    ("--jinja LLAMA_ARG_JINJA", "--no-jinja", true, "Accepted either way: templates always run as Jinja"),
];

/// The flag, the request's field that it sets, and the help.
#[rustfmt::skip]
pub const DEFAULTS: [(&str, &str, &str); 44] = [
    ("--n-predict --predict -n =N LLAMA_ARG_N_PREDICT", "n_predict", "The most tokens in a reply; -1 sets no limit"),
    ("--keep =N", "n_keep", "Prompt tokens that survive a context shift; -1 means all"),
    ("--reverse-prompt -r =TEXT", "stop", "A stop string"),
    ("--seed -s =N", "seed", "-1 takes a random one"),
    ("--samplers =LIST", "samplers", "The samplers in order, with ; between them"),
    ("--sampler-seq --sampling-seq =LETTERS", "samplers", "The samplers as letters [default: edskypmxt]"),
    ("--temp --temperature =N LLAMA_ARG_TEMPERATURE", "temperature", "0 takes the likeliest token [default: 0.8]"),
    ("--top-k =N LLAMA_ARG_TOP_K", "top_k", "0 is off [default: 40]"),
    ("--top-p =N LLAMA_ARG_TOP_P", "top_p", "1 is off [default: 0.95]"),
    ("--min-p =N LLAMA_ARG_MIN_P", "min_p", "0 is off [default: 0.05]"),
    ("--top-n-sigma --top-nsigma =N", "top_n_sigma", "-1 is off"),
    ("--typical-p --typical =N", "typical_p", "1 is off"),
    ("--xtc-probability =N", "xtc_probability", "0 is off"),
    ("--xtc-threshold =N", "xtc_threshold", "[default: 0.1]"),
    ("--repeat-last-n =N", "repeat_last_n", "The tokens that penalties look back over [default: 64]"),
    ("--repeat-penalty =N LLAMA_ARG_REPEAT_PENALTY", "repeat_penalty", "1 is off"),
    ("--presence-penalty =N LLAMA_ARG_PRESENCE_PENALTY", "presence_penalty", "0 is off"),
    ("--frequency-penalty =N LLAMA_ARG_FREQUENCY_PENALTY", "frequency_penalty", "0 is off"),
    ("--dry-multiplier =N", "dry_multiplier", "0 is off"),
    ("--dry-base =N", "dry_base", "[default: 1.75]"),
    ("--dry-allowed-length =N", "dry_allowed_length", "[default: 2]"),
    ("--dry-penalty-last-n =N", "dry_penalty_last_n", "[default: 64]"),
    ("--dry-sequence-breaker =TEXT", "dry_sequence_breakers", "Replaces the default breakers; none leaves none"),
    ("--adaptive-target =N", "adaptive_target", "Below 0 is off"),
    ("--adaptive-decay =N", "adaptive_decay", "[default: 0.9]"),
    ("--dynatemp-range =N", "dynatemp_range", "0 is off"),
    ("--dynatemp-exp =N", "dynatemp_exponent", "[default: 1]"),
    ("--mirostat =N", "mirostat", "The version; 0 is off"),
    ("--mirostat-lr =N", "mirostat_eta", "[default: 0.1]"),
    ("--mirostat-ent =N", "mirostat_tau", "[default: 5]"),
    ("--logit-bias -l =ID+BIAS", "logit_bias", "Make a token more or less likely"),
    ("--ignore-eos", "ignore_eos", "Never end a reply before its limit"),
    ("--grammar =GBNF", "grammar", "A grammar that replies must match"),
    ("--grammar-file =FILE", "grammar", "The same, from a file"),
    ("--json-schema -j =JSON", "json_schema", "A schema that replies must match"),
    ("--json-schema-file -jf =FILE", "json_schema", "The same, from a file"),
    ("--chat-template-kwargs =JSON LLAMA_ARG_CHAT_TEMPLATE_KWARGS", "chat_template_kwargs", "Variables for the chat template"),
    ("--reasoning -rea =on|off|auto LLAMA_ARG_REASONING", "chat_template_kwargs.enable_thinking", "Whether the model thinks"),
    ("--reasoning-effort =LEVEL LLAMA_ARG_REASONING_EFFORT", "reasoning_effort", "A level for the template, such as low"),
    ("--reasoning-format =FORMAT LLAMA_ARG_THINK", "reasoning_format", "none leaves reasoning in the text"),
    ("--reasoning-budget =N LLAMA_ARG_THINK_BUDGET", "reasoning_budget_tokens", "The most tokens of reasoning; -1 sets no limit"),
    ("--reasoning-budget-message =TEXT LLAMA_ARG_THINK_BUDGET_MESSAGE", "reasoning_budget_message", "What ends reasoning that is over its budget"),
    ("--sse-ping-interval =N LLAMA_ARG_SSE_PING_INTERVAL", "sse_ping_interval", "Seconds of silence before a ping; -1 is never [default: 30]"),
    ("--verbose --log-verbose -v", "verbose", "Add __verbose to OpenAI replies"),
];

/// The switches and defaults that mean nothing to `segno run`.
pub const SERVER_ONLY: &[&str] = &[
    "slots",
    "models-autoload",
    "ui",
    "metrics",
    "props",
    "spm-infill",
    "prefill-assistant",
    "cors-credentials",
    "sse-ping-interval",
    "verbose",
];

/// These tune llama.cpp's internals, or serve only a feature that is refused.
#[rustfmt::skip]
pub const IGNORED: &[&str] = &[
    "--threads-batch -tb =N", "--threads-http =N LLAMA_ARG_THREADS_HTTP", "--numa =V LLAMA_ARG_NUMA",
    "--cpu-mask -C =V", "--cpu-range -Cr =V", "--cpu-strict =V", "--prio =V", "--poll =V",
    "--cpu-mask-batch -Cb =V", "--cpu-range-batch -Crb =V", "--cpu-strict-batch =V", "--prio-batch =V", "--poll-batch =V",
    "--flash-attn -fa =? LLAMA_ARG_FLASH_ATTN", "--perf LLAMA_ARG_PERF", "--no-perf", "--escape -e", "--no-escape",
    "--kv-offload -kvo LLAMA_ARG_KV_OFFLOAD", "--no-kv-offload -nkvo", "--repack LLAMA_ARG_REPACK", "--no-repack -nr",
    "--no-host LLAMA_ARG_NO_HOST", "--op-offload", "--no-op-offload", "--check-tensors", "--warmup", "--no-warmup",
    "--direct-io -dio", "--no-direct-io -ndio",
    "--defrag-thold -dt =V", "--backend-sampling -bs LLAMA_ARG_BACKEND_SAMPLING", "--reuse-port LLAMA_ARG_REUSE_PORT",
    "--cont-batching -cb LLAMA_ARG_CONT_BATCHING", "--no-cont-batching -nocb",
    "--ctx-checkpoints --swa-checkpoints -ctxcp =N LLAMA_ARG_CTX_CHECKPOINTS",
    "--checkpoint-min-step -cms =N LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT", "--cache-reuse =N LLAMA_ARG_CACHE_REUSE",
    "--cache-idle-slots LLAMA_ARG_CACHE_IDLE_SLOTS", "--no-cache-idle-slots",

    "--n-cpu-ffn -ncffn =N LLAMA_ARG_N_CPU_FFN", "--moe-cache-cpu-share =N LLAMA_ARG_MOE_CACHE_CPU_SHARE",
    "--fit =? LLAMA_ARG_FIT",

    "--log-colors =? LLAMA_ARG_LOG_COLORS", "--log-prompts-dir =V",

    "--ui-config --webui-config =V LLAMA_ARG_UI_CONFIG",
    "--ui-config-file --webui-config-file =V LLAMA_ARG_UI_CONFIG_FILE", "--no-ui-mcp-proxy --no-webui-mcp-proxy",
    "--no-agent -no-ag",

    "--mmproj-offload LLAMA_ARG_MMPROJ_OFFLOAD",
    "--no-mmproj-offload", "--mmproj-device -mmdev =V", "--mtmd-batch-max-tokens =N LLAMA_ARG_MTMD_BATCH_MAX_TOKENS",
    "--media-allow-private-urls LLAMA_ARG_MEDIA_ALLOW_PRIVATE_URLS",


    "--spec-draft-p-split --draft-p-split =N LLAMA_ARG_SPEC_DRAFT_P_SPLIT",
    "--spec-draft-n-ubatch =N LLAMA_ARG_SPEC_DRAFT_N_UBATCH", "--spec-draft-sampling =V LLAMA_ARG_SPEC_DRAFT_SAMPLING",
    "--spec-draft-backend-sampling LLAMA_ARG_SPEC_DRAFT_BACKEND_SAMPLING", "--no-spec-draft-backend-sampling",
    "--spec-draft-device --device-draft -devd =V", "--ctx-size-draft -cd =N",
    "--spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft -ngld =N LLAMA_ARG_N_GPU_LAYERS_DRAFT",
    "--spec-draft-threads --threads-draft -td =N", "--spec-draft-threads-batch --threads-batch-draft -tbd =N",
    "--spec-draft-cpu-mask --cpu-mask-draft -Cd =V", "--spec-draft-cpu-range --cpu-range-draft -Crd =V",
    "--spec-draft-cpu-strict --cpu-strict-draft =V", "--spec-draft-prio --prio-draft =V",
    "--spec-draft-poll --poll-draft =V", "--spec-draft-cpu-mask-batch --cpu-mask-batch-draft -Cbd =V",
    "--spec-draft-cpu-strict-batch --cpu-strict-batch-draft =V", "--spec-draft-prio-batch --prio-batch-draft =V",
    "--spec-draft-poll-batch --poll-batch-draft =V", "--spec-draft-override-tensor --override-tensor-draft -otd =V",
    "--spec-draft-cpu-moe --cpu-moe-draft -cmoed LLAMA_ARG_SPEC_DRAFT_CPU_MOE",
    "--spec-draft-n-cpu-moe --spec-draft-ncmoe --n-cpu-moe-draft -ncmoed =N LLAMA_ARG_SPEC_DRAFT_N_CPU_MOE",
    "--spec-ngram-mod-n-min =N", "--spec-ngram-mod-n-max =N", "--spec-ngram-mod-n-match =N",
    "--spec-ngram-simple-size-n =N", "--spec-ngram-simple-size-m =N", "--spec-ngram-simple-min-hits =N",
    "--spec-ngram-map-k-size-n =N", "--spec-ngram-map-k-size-m =N", "--spec-ngram-map-k-min-hits =N",
    "--spec-ngram-map-k4v-size-n =N", "--spec-ngram-map-k4v-size-m =N", "--spec-ngram-map-k4v-min-hits =N",
    "--spec-ngram-size-n =N", "--spec-ngram-size-m =N", "--spec-ngram-min-hits =N",
    "--lookup-cache-static -lcs =V", "--lookup-cache-dynamic -lcd =V",
];

/// Ignoring these would change results, or leave out a protection. Each group has its reason.
#[rustfmt::skip]
pub const REFUSED: &[(&str, &[&str])] = &[
    ("merge the vector into the model", &[
        "--control-vector =V", "--control-vector-scaled =?", "--control-vector-layer-range =?",
    ]),
    ("segno does not speak", &["--tts-lang =V", "--tts-voice =V"]),
    ("segno reads no such input", &[
        "--mmproj-url -mmu =V LLAMA_ARG_MMPROJ_URL", "--video-fps =N",
        "--video-timestamp-interval =N", "--video-ffmpeg-dir =V",
    ]),
    ("tools and MCP servers run in the client", &[
        "--tools =V LLAMA_ARG_TOOLS", "--tools-runtime =V", "--allow-unauthenticated-tools", "--agent -ag LLAMA_ARG_AGENT",
        "--mcp-servers-config =V LLAMA_ARG_MCP_SERVERS_CONFIG", "--mcp-servers-json =V LLAMA_ARG_MCP_SERVERS_JSON",
        "--ui-mcp-proxy --webui-mcp-proxy LLAMA_ARG_UI_MCP_PROXY", "--ui-mcp-proxy-allow-private-urls",
    ]),
    ("leave TLS, static files and tunnels to a reverse proxy", &[
        "--ssl-key-file =V LLAMA_ARG_SSL_KEY_FILE", "--ssl-cert-file =V LLAMA_ARG_SSL_CERT_FILE",
        "--path =V LLAMA_ARG_STATIC_PATH", "--connect LLAMA_ARG_CONNECT", "--connect-code =V",
    ]),
    ("name the model with -m FILE or -hf REPO", &[
        "--model-url -mu =V LLAMA_ARG_MODEL_URL", "--docker-repo -dr =V LLAMA_ARG_DOCKER_REPO", "--shard --ple =V LLAMA_ARG_SHARD",
        "--embd-gemma-default", "--fim-qwen-1.5b-default", "--fim-qwen-3b-default", "--fim-qwen-7b-default",
        "--fim-qwen-7b-spec", "--fim-qwen-14b-spec", "--fim-qwen-30b-default", "--gpt-oss-20b-default",
        "--gpt-oss-120b-default", "--vision-gemma-4b-default", "--vision-gemma-12b-default",
    ]),
    ("give -c and -np without --kv-unified", &["--kv-unified-per-slot =N LLAMA_ARG_KV_UNIFIED_PER_SLOT"]),
    ("run segno completions bash", &["--completion-bash"]),
    ("segno has nothing like it", &[
        "--rpc =V LLAMA_ARG_RPC", "--yarn-ext-factor =N LLAMA_ARG_YARN_EXT_FACTOR",
    ]),
];
