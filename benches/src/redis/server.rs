//! The benchmark's `redis-server`, and a proxy that delays its replies.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

pub struct ServerProcess {
    process: Child,
    port: u16,
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl ServerProcess {
    pub fn start_server() -> Option<Self> {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]);
        let process = command.stdout(Stdio::null()).spawn().ok()?;
        sleep(Duration::from_millis(500));
        Some(Self { process, port })
    }

    pub fn get_url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// User and system time together.
    pub fn read_cpu_nanos(&self) -> f64 {
        let mut client = redis::Client::open(self.get_url()).unwrap();
        let info: redis::InfoDict = redis::cmd("INFO").arg("cpu").query(&mut client).unwrap();
        ["used_cpu_user", "used_cpu_sys"]
            .map(|name| info.get::<f64>(name).unwrap() * 1e9)
            .iter()
            .sum()
    }

    /// Returns the proxy's URL.
    pub fn start_proxy(&self, delay: Duration) -> String {
        let (listener, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.port);
        let url = format!("redis://{}", listener.local_addr().unwrap());
        spawn(move || {
            for client in listener.incoming().flatten() {
                forward_connection(client, TcpStream::connect(("127.0.0.1", port))?, delay)?;
            }
            std::io::Result::Ok(())
        });
        url
    }
}

fn forward_connection(
    mut client: TcpStream,
    mut server: TcpStream,
    delay: Duration,
) -> std::io::Result<()> {
    client.set_nodelay(true).and_then(|()| server.set_nodelay(true))?;
    let (mut from_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
    let (sender, receiver) = std::sync::mpsc::channel();
    spawn(move || {
        (std::io::copy(&mut from_client, &mut to_server), to_server.shutdown(Shutdown::Both))
    });
    spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = server.read(&mut buffer) {
            let _closed = sender.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    spawn(move || {
        receiver.iter().try_for_each(|(due, bytes): (Instant, Vec<u8>)| {
            sleep(due.saturating_duration_since(Instant::now()));
            client.write_all(&bytes)
        })
    });
    Ok(())
}
