//! The command line of `rouse-demo`, which has the tour, the demo platform and a tiny web server.

use std::{net::SocketAddr, process::ExitCode};

use anyhow::Context;
use clap::Parser;
use rouse_demo::{
    hello,
    platform::{self, Platform, actor},
    stack::{self, Stack},
    tour,
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

/// A small platform whose actors sleep when idle, and a tour of Rouse in front of it.
#[derive(Parser)]
#[command(name = "rouse-demo", version)]
enum Command {
    /// Run a tiny web server, to try `rouse run` with
    Hello {
        /// The port to listen on, at 127.0.0.1. `rouse run` sets the variable
        #[arg(long, env = "PORT")]
        port: u16,
    },
    /// Run Envoy, coordinators and the platform on loopback, and play the tour
    Tour {
        /// Exit after the tour
        #[arg(long)]
        once: bool,
        #[command(flatten)]
        programs: stack::Programs,
    },
    /// Run the platform alone: the backend API, and GET /resumes for its record
    Platform {
        /// The backend API. Actors listen on the same IP
        #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:7500")]
        listen: SocketAddr,
        #[command(flatten)]
        timing: platform::Timing,
    },
    #[command(hide = true)]
    Actor(actor::Flags),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Hello { port } => hello::serve(port).await,
        Command::Tour { once, programs } => play_tour(programs, once).await,
        Command::Platform { listen, timing } => run_platform(listen, timing).await,
        Command::Actor(flags) => actor::run(flags).await,
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

async fn play_tour(programs: stack::Programs, once: bool) -> anyhow::Result<()> {
    let stopped = stop_signal()?;
    let mut stack = Stack::prepare(programs).await?;
    let play = async {
        stack.start().await?;
        tour::play(&mut stack).await?;
        if once {
            return Ok(());
        }
        tour::invite(&stack);
        stack.keep_serving().await
    };
    let result = tokio::select! {
        biased;
        () = stopped => if once { Err(anyhow::anyhow!("the tour was interrupted")) } else { Ok(()) },
        result = play => result.inspect_err(|_| stack.print_logs()),
    };
    stack.stop().await;
    result
}

async fn run_platform(listen: SocketAddr, timing: platform::Timing) -> anyhow::Result<()> {
    let stopped = stop_signal()?;
    let listener = TcpListener::bind(listen).await.with_context(|| format!("--listen {listen}"))?;
    println!("The demo platform is at http://{}", listener.local_addr()?);
    let platform = Platform::serve(listener, timing, |event| println!("{event}"))?;
    stopped.await;
    platform.stop().await;
    Ok(())
}

/// Catches the signals from the moment of the call, not from the first poll.
fn stop_signal() -> anyhow::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
