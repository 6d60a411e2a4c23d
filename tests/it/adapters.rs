use std::io::{Read, Write};
use std::sync::Arc;

use atomic_limiter::adapter::{ThrottleLayer, ThrottledIo, ThrottledSink, ThrottledStream};
use atomic_limiter::*;
use futures::{SinkExt, StreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;
use tower::{Layer, ServiceExt};

use crate::support::{create_limiter, millis};

fn create_paused<P: Policy>(policy: P) -> Limiter<P, TokioClock> {
    Limiter::with_clock(policy, TokioClock::new())
}

#[tokio::test(start_paused = true)]
async fn stream_and_sink_pace_items() {
    let (limiter, start) =
        (create_paused(LeakyBucket::new(Rate::per_second(10)).with_queue(0)), Instant::now());
    let times: Vec<_> =
        ThrottledStream::new(stream::iter(0..3), &limiter).map(|_| start.elapsed()).collect().await;
    assert_eq!((times, start.elapsed()), (vec![millis(0), millis(100), millis(200)], millis(200)));
    let mut sink = ThrottledSink::new(Vec::new(), &limiter);
    sink.send_all(&mut stream::iter([1, 2, 3].map(Ok))).await.unwrap();
    sink.close().await.unwrap();
    assert_eq!((&sink.get_ref()[..], start.elapsed()), (&[1, 2, 3][..], millis(500)));
}

#[tokio::test(start_paused = true)]
async fn async_io_splits_large_buffers_at_rate() {
    async fn check_policy<P: Policy>(policy: P, expected_millis: std::ops::RangeInclusive<u128>) {
        let data: Vec<u8> = (0..50_000).map(|index| index as u8).collect();
        let (start, mut writer) =
            (Instant::now(), ThrottledIo::new(Vec::new(), create_paused(policy)));
        writer.write_all_buf(&mut &data[..]).await.unwrap();
        assert!(
            expected_millis.contains(&start.elapsed().as_millis()) && *writer.get_ref() == data,
            "{:?} under {policy:?}",
            start.elapsed()
        );
        let (start, mut copy) = (Instant::now(), Vec::with_capacity(60_000));
        AsyncReadExt::read_to_end(
            &mut ThrottledIo::new(&data[..], create_paused(policy)),
            &mut copy,
        )
        .await
        .unwrap();
        assert!(
            expected_millis.contains(&start.elapsed().as_millis()) && copy == data,
            "{:?} under {policy:?}",
            start.elapsed()
        );
    }
    let rate = "10 kB/s".parse().unwrap();
    check_policy(TokenBucket::new(rate), 4_000..=4_010).await;
    check_policy(SlidingWindow::new(rate), 4_000..=4_010).await;
    check_policy(LeakyBucket::new(rate), 4_980..=5_010).await;
    check_policy(TokenBucket::new(rate).with_burst(1), 4_990..=5_010).await;
}

#[tokio::test]
async fn socket_is_charged_bytes_moved_and_passes_shutdown() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (limiter, _) = create_limiter(TokenBucket::new(Rate::per_hour(1 << 30)));
    let mut client = ThrottledIo::new(
        TcpStream::connect(listener.local_addr().unwrap()).await.unwrap(),
        &limiter,
    );
    let (mut server, _) = listener.accept().await.unwrap();
    let echo = tokio::spawn(async move {
        let byte_count = tokio::io::copy(&mut server, &mut tokio::io::sink()).await.unwrap();
        server.write_all(byte_count.to_string().as_bytes()).await.unwrap();
    });
    // Larger than the socket's buffer, so that some writes are partial or not ready.
    client.write_all(&vec![0; 20_000_000]).await.unwrap();
    client.shutdown().await.unwrap();
    let mut reply = String::new();
    client.read_to_string(&mut reply).await.unwrap();
    echo.await.unwrap();
    assert_eq!((reply.as_str(), limiter.available()), ("20000000", (1 << 30) - 20_000_008));
}

#[test]
fn blocking_io_charges_bytes_moved_and_passes_errors() {
    let (limiter, _) = create_limiter(TokenBucket::new(Rate::per_hour(100)));
    let mut target = [0; 7];
    let error = ThrottledIo::new(&mut target[..], &limiter).write_all(&[1; 30]).unwrap_err();
    assert_eq!((error.kind(), limiter.available()), (std::io::ErrorKind::WriteZero, 93));
    assert_eq!(
        Read::read_to_end(&mut ThrottledIo::new(&[1u8; 5][..], &limiter), &mut Vec::new()).unwrap(),
        5
    );
    assert_eq!(limiter.available(), 88);
    assert_eq!(Write::write(&mut ThrottledIo::new(Vec::new(), &limiter), &[1; 500]).unwrap(), 88);
}

#[tokio::test]
async fn layer_clones_share_one_limit_on_hyper_client() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, axum::Router::new().fallback(async || "hello")).into_future(),
    );
    let (limiter, clock) = create_limiter(TokenBucket::new(Rate::per_second(4)));
    let limiter = Arc::new(limiter);
    let layer = ThrottleLayer::new(Arc::clone(&limiter))
        .with_cost(|request: &::http::Request<String>| request.body().len() as u64);
    let client = hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new())
        .build_http::<String>();
    let send_body = |body: &str| {
        layer
            .clone()
            .layer(client.clone())
            .oneshot(::http::Request::post(&url).body(body.to_owned()).unwrap())
    };
    assert_eq!(send_body("abc").await.unwrap().status(), 200);
    assert!(send_body("too large").await.unwrap_err().is::<Denied>());
    let mut waiting = Box::pin(send_body("ab"));
    assert!(futures::poll!(&mut waiting).is_pending() && limiter.available() == 0);
    clock.advance(millis(250));
    assert_eq!(waiting.await.unwrap().status(), 200);
}
