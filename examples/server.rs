//! An axum service behind the layer. It reloads its config file on SIGHUP, and serves `/metrics`.
//! Given a state file, it restores its clients' state on start, and saves it every 10 s and on shutdown.
//!
//! `cargo run --release --all-features --example server -- [CONFIG.toml] [ADDR] [--state=FILE]`

use std::error::Error;
use std::io::Write;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use atomic_limiter::http::{Attributes, Config, RateLimitLayer, StreamedCost};
use axum::body::Body;
use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Extension, Router};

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

fn restore_state(layer: &RateLimitLayer, path: &str) -> Result<(), Box<dyn Error>> {
    if std::fs::exists(path)? {
        layer.restore_snapshot(serde_json::from_slice(&std::fs::read(path)?)?)?;
    }
    // A path that cannot be written is better known now.
    Ok(save_state(layer, path)?)
}

/// The rename is atomic, so a crash leaves the old file or the new one.
fn save_state(layer: &RateLimitLayer, path: &str) -> std::io::Result<()> {
    let temporary_path = format!("{path}.tmp");
    let mut file = std::fs::File::create(&temporary_path)?;
    file.write_all(&serde_json::to_vec(&layer.create_snapshot())?)?;
    file.sync_all()?;
    std::fs::rename(temporary_path, path)
}

/// Saves once more, and ends, when the sender of `shutdown` is dropped.
fn save_periodically(
    layer: &RateLimitLayer,
    path: &str,
    shutdown: &mpsc::Receiver<()>,
) -> Result<(), String> {
    let save = || save_state(layer, path).map_err(|error| format!("{path}: {error}"));
    while shutdown.recv_timeout(Duration::from_secs(10)) == Err(mpsc::RecvTimeoutError::Timeout) {
        save().unwrap_or_else(|error| eprintln!("not saved: {error}"));
    }
    save()
}

fn listen_for_shutdown() -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut terminate_signals =
        tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    Ok(async move {
        #[cfg(unix)]
        tokio::select! { _ = tokio::signal::ctrl_c() => {}, _ = terminate_signals.recv() => {} }
        #[cfg(not(unix))]
        let _ = tokio::signal::ctrl_c().await;
    })
}

/// A real server would check a token. This one believes the `x-user` header.
async fn authenticate_request(mut request: Request) -> Request {
    let user = request.headers().get("x-user").and_then(|user| user.to_str().ok());
    let attributes: Attributes = user.map(|user| ("user", user.to_owned())).into_iter().collect();
    request.extensions_mut().insert(attributes);
    request
}

async fn export_rows() -> impl IntoResponse {
    let cost = StreamedCost::default();
    let reporter = cost.clone();
    let rows = (1..=30).map(move |row_count| {
        reporter.set_cost(row_count);
        Ok::<_, std::io::Error>(format!("row {row_count}\n"))
    });
    (Extension(cost), Body::from_stream(futures::stream::iter(rows)))
}

async fn run_server() -> Result<(), Box<dyn Error>> {
    let (state_files, arguments): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|text| text.starts_with("--state="));
    let state_file = state_files.last().map(|text| text["--state=".len()..].to_owned());
    let (addresses, files): (Vec<_>, Vec<_>) =
        arguments.into_iter().partition(|text| text.parse::<SocketAddr>().is_ok());
    let prometheus = metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
    let layer = RateLimitLayer::from_config(read_config(files.first())?)?;
    #[cfg(feature = "redis")]
    match layer.check_connection().await {
        Err(error) if error.is_outage() => eprintln!("starting without Redis: {error}"),
        result => result.map_err(|error| format!("Redis: {error}"))?,
    }
    if let Some(path) = &state_file {
        restore_state(&layer, path).map_err(|error| format!("{path}: {error}"))?;
    }
    #[cfg(unix)]
    reload_on_hangup(layer.clone(), files.first().cloned())?;

    // The exporter keeps each histogram sample until `run_upkeep` is called.
    let exporter = prometheus.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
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
        .route("/orgs/{org}/export", get(export_rows))
        .route("/orgs/{org}/{item}", get(async || "item\n"))
        .route("/search", post(async || "results\n"))
        .route("/health", get(async || "ok\n"))
        .layer(layer.clone())
        .layer(axum::middleware::map_request(authenticate_request))
        .route("/metrics", get(render_metrics));

    let address = addresses.first().or(files.get(1)).map_or("127.0.0.1:3000", String::as_str);
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .map_err(|error| format!("{address}: {error}"))?;
    let ((sender, receiver), shutdown) = (mpsc::channel(), listen_for_shutdown()?);
    let saver = std::thread::spawn(move || {
        state_file.map_or(Ok(()), |path| save_periodically(&layer, &path, &receiver))
    });
    println!("listening on {}", listener.local_addr()?);
    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    axum::serve(listener, service).with_graceful_shutdown(shutdown).await?;
    drop(sender);
    Ok(saver.join().expect("saving does not panic")?)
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
