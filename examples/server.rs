//! An axum service behind the layer. It reloads its config file on SIGHUP, and serves `/metrics`.
//!
//! `cargo run --release --all-features --example server -- [CONFIG.toml] [ADDR]`

use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;

use atomic_limiter::http::{Config, RateLimitLayer};
use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::{get, post};

fn read_config(file: Option<&String>) -> Result<Config, Box<dyn Error>> {
    let text = match file {
        Some(file) => std::fs::read_to_string(file).map_err(|error| format!("{file}: {error}"))?,
        None => include_str!("server.toml").into(),
    };
    // The parser's own message quotes the line, which could hold Redis's password.
    Ok(toml::from_str(&text).map_err(|error: toml::de::Error| {
        let line = 1 + text[..error.span().map_or(0, |span| span.start)].matches('\n').count();
        format!("line {line}: {}", error.message())
    })?)
}

#[cfg(unix)]
fn reload_on_hangup(layer: RateLimitLayer, file: Option<String>) -> std::io::Result<()> {
    let mut hangup_signals =
        tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangup_signals.recv().await.is_some() {
            match read_config(file.as_ref()).and_then(|config| Ok(layer.reload_config(config)?)) {
                Ok(()) => eprintln!("reloaded"),
                Err(error) => eprintln!("not reloaded: {error}"),
            }
        }
    });
    Ok(())
}

async fn run_server() -> Result<(), Box<dyn Error>> {
    let (addresses, files): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|text| text.parse::<SocketAddr>().is_ok());
    let prometheus = metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
    let layer = RateLimitLayer::from_config(read_config(files.first())?)?;
    #[cfg(unix)]
    reload_on_hangup(layer.clone(), files.first().cloned())?;

    // The exporter keeps each histogram sample until `run_upkeep` is called.
    let exporter = prometheus.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(std::time::Duration::from_secs(5)).await;
            exporter.run_upkeep();
        }
    });
    let rules = layer.clone();
    let render_metrics = async move || {
        rules.report_metrics();
        prometheus.render()
    };
    let app = Router::new()
        .route("/get/{id}", get(async |Path(id): Path<String>| format!("item {id}\n")))
        .route("/post", post(async || "posted\n"))
        .route(
            "/login",
            post(async |password: String| {
                if password == "correct horse" { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
            }),
        )
        .route("/health", get(async || "ok\n"))
        .layer(layer)
        .route("/metrics", get(render_metrics));

    let address = addresses.first().or(files.get(1)).map_or("127.0.0.1:3000", String::as_str);
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .map_err(|error| format!("{address}: {error}"))?;
    println!("listening on {}", listener.local_addr()?);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    run_server().await.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
