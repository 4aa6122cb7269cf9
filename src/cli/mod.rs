//! The `larder` command: the server with memcached's flags, and the operator's commands.

mod check;
mod operate;
mod serve;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::document;
use serve::Flags;

const EXAMPLES: &str = "\
Examples:
  larder -m 1024                 a memcached with 1 GiB, on 127.0.0.1:11211
  larder --config larder.toml    the same, filling itself from the file's routes
  larder explain user:7          why did this key miss?";

/// A memcached replacement that fills itself from S3 and MySQL.
///
/// With no command, it runs the server.
#[derive(Parser)]
#[command(name = "larder", version, after_help = EXAMPLES, long_about = None, max_term_width = 110)]
#[command(args_override_self = true, infer_long_args = true, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Validate the configuration, and try each route against its origin
    Check(Box<check::Arguments>),
    #[command(flatten)]
    Operate(Box<operate::Command>),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let cli = match parse(std::env::args_os().collect()) {
        Ok(cli) => cli,
        Err(error) => {
            // Nobody is left to tell if this fails. memcached's status for a bad flag is 1, clap's is 2.
            let _ = error.print();
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    match run(cli) {
        Ok(status) => status,
        // `larder keys | head` is not a failure.
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "larder: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

fn parse(arguments: Vec<OsString>) -> Result<Cli, clap::Error> {
    static AS_MEMCACHED: LazyLock<String> = LazyLock::new(|| {
        format!("{} (larder {})", crate::protocol::MEMCACHED_VERSION, env!("CARGO_PKG_VERSION"))
    });
    let mut command = Cli::command();
    // Scripts read the second word of `memcached -V`.
    if arguments.first().is_some_and(|program| Path::new(program).ends_with("memcached")) {
        command = command.display_name("memcached").version(AS_MEMCACHED.as_str());
    }
    Cli::from_arg_matches(&command.try_get_matches_from(arguments)?)
}

fn run(cli: Cli) -> Result<ExitCode> {
    match cli.command {
        None => {
            refuse_misplaced(&cli.flags.stray)?;
            serve::run(&cli.flags)?;
        }
        Some(Command::Check(arguments)) => return check::run(*arguments),
        Some(Command::Operate(command)) => return operate::run(*command),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "larder", &mut script);
            io::stdout().write_all(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// memcached ignores stray words, and deployments pass some. One that was meant must not start a server.
fn refuse_misplaced(stray: &[String]) -> Result<()> {
    let cli = Cli::command();
    let commands: Vec<_> = cli.get_subcommands().map(clap::Command::get_name).collect();
    for word in stray {
        if let Some(command) = document::nearest(word, &commands) {
            bail!("did you mean `larder {command}`? A command comes before its flags");
        } else if word.ends_with(".toml") {
            bail!("name a configuration file with --config {word}");
        }
    }
    Ok(())
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn flags(arguments: &[&str]) -> Result<Flags, clap::Error> {
        Ok(parse(["larder"].iter().chain(arguments).map(Into::into).collect())?.flags)
    }

    #[test]
    fn the_grammar_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn a_misplaced_command_or_file_starts_no_server() {
        let refused =
            |arguments| refuse_misplaced(&flags(arguments).unwrap().stray).map_err(|e| e.to_string());
        assert!(refused(&["stat"]).unwrap_err().contains("larder stats"));
        assert!(refused(&["--config", "a.toml", "check"]).unwrap_err().contains("larder check"));
        assert!(refused(&["a.toml"]).unwrap_err().contains("--config a.toml"));
        assert_eq!(refused(&["memcached", "-v", "extra"]), Ok(()));
    }
}
