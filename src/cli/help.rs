//! The help. `-h` has the flags that most people need, and examples; `--help` has every flag.

use clap::Command;

/// Each command, the ids of the flags in its short help, and its examples.
const SHORT_HELP: [(&str, &[&str], &str); 4] = [
    (
        "serve",
        &[
            "model",
            "hf_repo",
            "ctx_size",
            "parallel",
            "device",
            "n_gpu_layers",
            "cache_disk",
            "models_dir",
            "sleep_idle_seconds",
            "host",
            "port",
            "api_key",
        ],
        "  segno                                    Serve all your models, each when it is asked for
  segno -m model.gguf                      Serve a file on http://127.0.0.1:8080
  segno -hf OWNER/NAME:Q4_K_M -c 32768     Download a model, and set its context
  segno -m model.gguf --cache-disk state   Keep conversations across restarts",
    ),
    (
        "run",
        &[
            "name",
            "hf_repo",
            "prompt",
            "system_prompt",
            "image",
            "resume_last",
            "ctx_size",
            "device",
            "n-predict",
            "temp",
        ],
        "  segno run model.gguf                                Chat; /help lists the commands
  segno run HuggingFaceTB/SmolLM2-135M-Instruct       Download a model and chat
  git diff | segno run model.gguf -p 'Review this'    Answer once, about what is piped in",
    ),
    (
        "fit",
        &[
            "model",
            "hf_repo",
            "ctx_size",
            "device",
            "n_gpu_layers",
            "n_cpu_moe",
            "fit_target",
            "fit_ctx",
            "moe_cache_mib",
        ],
        "  segno fit -m model.gguf -c 65536
  segno fit -hf OWNER/NAME:Q4_K_M      Fetches only the file's header",
    ),
    (
        "inspect",
        &["name", "hf_repo", "json"],
        "  segno inspect model.gguf
  segno inspect -hf HuggingFaceTB/SmolLM2-135M-Instruct --json",
    ),
];

const EXAMPLES: &str = "Examples:
  segno run HuggingFaceTB/SmolLM2-135M-Instruct    Download a model and chat in the terminal
  segno -m model.gguf                              Serve it, with a page on http://127.0.0.1:8080
  segno serve -h                                   A command's main flags; --help has all of them";

pub fn with_help(mut cli: Command) -> Command {
    for (name, common, examples) in SHORT_HELP {
        cli = cli.mut_subcommand(name, |command| {
            let examples = format!("Examples:\n{examples}");
            let command = command.mut_args(|flag| {
                let is_common = common.contains(&flag.get_id().as_str());
                flag.hide_short_help(!is_common)
            });
            command.after_help(format!("{examples}\n\n--help lists every flag.")).after_long_help(examples)
        });
    }
    cli.after_help(EXAMPLES)
}
