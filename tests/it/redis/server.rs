//! `redis-server` processes of the test's own, and a proxy in front of one, on loopback.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use atomic_limiter::redis::Server;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub struct Node {
    pub port: u16,
    config: String,
    process: Option<Child>,
}

pub async fn wait_until(description: &str, mut is_done: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !is_done().await {
        assert!(start.elapsed().as_secs() < 30, "still waiting for {description}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub fn find_free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Node {
    /// `config` is added to the server's file. It is a sentinel if that monitors a primary.
    pub async fn start_node(config: &str) -> Self {
        let port = find_free_port();
        let mut node = Self {
            port,
            config: format!("bind 127.0.0.1\nport {port}\n{config}\n"),
            process: None,
        };
        node.restart_process().await;
        node
    }

    pub async fn start_cluster() -> Vec<Self> {
        let (mut nodes, mut first_ports) = (Vec::new(), None);
        for slots in ["0 5460", "5461 10922", "10923 16383"] {
            let bus_port = find_free_port();
            let node = Self::start_node(&format!(
                "cluster-enabled yes\ncluster-port {bus_port}\ncluster-require-full-coverage no"
            ))
            .await;
            node.run_command::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
            let (port, bus_port) = *first_ports.get_or_insert((node.port, bus_port));
            node.run_command::<()>(&format!("CLUSTER MEET 127.0.0.1 {port} {bus_port}"));
            nodes.push(node);
        }
        let is_ready = |node: &Self| {
            ["cluster_state:ok", "slots_assigned:16384"]
                .iter()
                .all(|line| node.run_command::<String>("CLUSTER INFO").contains(line))
        };
        wait_until("the cluster", async || nodes.iter().all(is_ready)).await;
        nodes
    }

    fn get_directory(&self) -> PathBuf {
        PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("redis-{}", self.port))
    }

    /// `REDIS_SERVER` names another server, such as `valkey-server`.
    pub async fn restart_process(&mut self) {
        let is_sentinel = self.config.contains("sentinel monitor");
        std::fs::create_dir_all(self.get_directory()).unwrap();
        std::fs::write(self.get_directory().join("server.conf"), &self.config).unwrap();
        let mut command =
            Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        command.arg("server.conf").args(if is_sentinel {
            &["--sentinel"][..]
        } else {
            &["--save", ""]
        });
        self.process = Some(
            command
                .current_dir(self.get_directory())
                .stdout(Stdio::null())
                .spawn()
                .expect("redis-server is installed"),
        );
        wait_until("Redis to start", async || self.create_client().get_connection().is_ok()).await;
    }

    pub fn kill_process(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }

    pub fn get_url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn create_client(&self) -> redis::Client {
        redis::Client::open(self.get_url()).unwrap()
    }

    pub fn create_server(&self) -> Server {
        create_server(&self.get_url())
    }

    pub fn run_command<T: redis::FromRedisValue>(&self, line: &str) -> T {
        let words: Vec<_> = line.split(' ').collect();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.create_client()).unwrap()
    }

    pub fn count_script_calls(&self) -> u64 {
        let stats: String = self.run_command("INFO commandstats");
        stats
            .split_once("cmdstat_evalsha:calls=")
            .map_or(0, |(_, rest)| rest.split(',').next().unwrap().parse().unwrap())
    }
}

/// With a timeout that a busy machine does not reach.
pub fn create_server(url: &str) -> Server {
    Server::from_url(url).unwrap().with_timeout(Duration::from_secs(20))
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill_process();
        let _ = std::fs::remove_dir_all(self.get_directory());
    }
}

#[derive(Default)]
pub struct Proxy {
    port: AtomicU16,
    /// Where new connections go.
    pub target_port: AtomicU16,
    /// This many replies are dropped, each with its connection.
    pub drop_count: AtomicU64,
    /// While it is set, each connection is closed at its next request.
    pub is_refusing: AtomicBool,
    /// How late each reply arrives.
    pub delay_millis: AtomicU64,
    /// Connections that were opened under a lower number pass no more replies.
    pub generation: AtomicU64,
}

impl Proxy {
    pub async fn start_proxy(target: &Node) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Arc::new(Self {
            port: listener.local_addr().unwrap().port().into(),
            target_port: target.port.into(),
            ..Self::default()
        });
        let shared = Arc::clone(&proxy);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(Arc::clone(&shared).forward_connection(client));
            }
        });
        proxy
    }

    async fn forward_connection(self: Arc<Self>, mut client: TcpStream) -> std::io::Result<()> {
        let (generation, mut server) = (
            self.generation.load(Relaxed),
            TcpStream::connect(("127.0.0.1", self.target_port.load(Relaxed))).await?,
        );
        client.set_nodelay(true).and_then(|()| server.set_nodelay(true))?;
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.split(), server.split());
        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
        let read_replies = async {
            let mut buffer = vec![0; 1 << 16];
            while let length @ 1.. = from_server.read(&mut buffer).await? {
                let delay = Duration::from_millis(self.delay_millis.load(Relaxed));
                sender.send((Instant::now() + delay, buffer[..length].to_vec())).unwrap();
            }
            Ok(())
        };
        let write_replies = async {
            while let Some((due, bytes)) = receiver.recv().await {
                tokio::time::sleep_until(due.into()).await;
                let count_drop = |count: u64| count.checked_sub(1);
                if self.drop_count.fetch_update(Relaxed, Relaxed, count_drop).is_ok() {
                    break;
                } else if generation == self.generation.load(Relaxed) {
                    to_client.write_all(&bytes).await?;
                }
            }
            Ok(())
        };
        let forward_requests = async {
            let mut buffer = vec![0; 1 << 16];
            while let length @ 1.. = from_client.read(&mut buffer).await?
                && !self.is_refusing.load(Relaxed)
            {
                to_server.write_all(&buffer[..length]).await?;
            }
            Ok(())
        };
        tokio::select! {
            result = read_replies => result,
            result = write_replies => result,
            result = forward_requests => result,
        }
    }

    pub fn get_url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port.load(Relaxed))
    }
}
