//! The `feedline` command.

fn main() -> std::process::ExitCode {
    feedline::cli::run(std::env::args_os(), None).into()
}
