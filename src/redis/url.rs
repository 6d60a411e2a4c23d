//! Reads a server's URL. No error repeats it, since it may hold a password.

use std::collections::HashMap;

use ::redis::{
    Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, TlsCertificates,
};
use percent_encoding::percent_decode_str;

use crate::error::Checked;

const URL_FORMS: &str = "it must look like redis://[user:password@]host:port[/db], redis+cluster://host:port,host:port \
    or redis+sentinel://host:port,host:port/service[/db], with rediss for TLS";

const UNKNOWN_OPTION: &str = "it has an unknown or repeated option. TLS takes the scheme rediss, with the options \
    ca_file, cert_file and key_file. A sentinel takes sentinel_username and sentinel_password, a Unix socket \
    db, user and pass, and any of them protocol";

/// A cluster node's or a primary's host and port.
pub type NodeAddress = (String, u16);

pub struct ServerUrl {
    /// The server, the cluster's first nodes, or the sentinels.
    pub seeds: Vec<ConnectionInfo>,
    /// The credentials and the TLS settings for the nodes that the seeds name.
    template: ConnectionInfo,
    pub sentinel_service: Option<String>,
    /// The paths of the root certificates, the client's certificate and its key.
    tls_files: [Option<String>; 3],
}

fn decode_text(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// The options by their names in lower case, with values that are still percent-encoded.
fn parse_options<'a>(query: &'a str, names: &[&str]) -> Checked<HashMap<String, &'a str>> {
    let mut options = HashMap::new();
    for option in query.split('&').filter(|option| !option.is_empty()) {
        let (name, value) = option.split_once('=').ok_or(UNKNOWN_OPTION)?;
        let name = name.trim().to_ascii_lowercase().replace('-', "_");
        if name != "protocol" && !names.contains(&&*name) || options.insert(name, value).is_some() {
            return Err(UNKNOWN_OPTION);
        }
    }
    Ok(options)
}

impl ServerUrl {
    pub fn parse_url(url: &str) -> Checked<Self> {
        let (url, fragment) = url.split_at(url.find('#').unwrap_or(url.len()));
        let (url, query) = url.split_once('?').unwrap_or((url, ""));
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase().replace('-', "+");
        let (scheme, mode) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let is_tcp = matches!(scheme, "redis" | "rediss" | "valkey" | "valkeys") && mode != "unix";
        let names = ["ca_file", "cert_file", "key_file", "sentinel_username", "sentinel_password"];
        let mut options = parse_options(
            query,
            match (is_tcp, mode) {
                (false, _) => &["db", "user", "pass"],
                (true, "sentinel") => &names,
                (true, _) => &names[..3],
            },
        )?;
        let [ca_file, cert_file, key_file, sentinel_username, sentinel_password] =
            names.map(|name| options.remove(name));
        let query: String =
            options.iter().map(|(name, value)| format!("{name}={value}&")).collect();
        let create_info = |url: &str| {
            let info =
                format!("{url}?{query}{fragment}").into_connection_info().map_err(|_| URL_FORMS)?;
            let tcp_settings = info.tcp_settings().clone().set_nodelay(true);
            Ok(info.set_tcp_settings(tcp_settings))
        };
        if !is_tcp {
            let template = create_info(url)?;
            let seeds = vec![template.clone()];
            return Ok(Self {
                seeds,
                template,
                sentinel_service: None,
                tls_files: Default::default(),
            });
        }
        let (authority, mut path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (credentials, hosts) =
            authority.split_at(authority.rfind('@').map_or(0, |index| index + 1));
        let sentinel_service = match mode {
            "sentinel" => {
                let service = path.trim_start_matches('/').split('/').next();
                let service = service.filter(|service| !service.is_empty()).ok_or(
                    "it has no service name after the sentinels, as in redis+sentinel://host:26379/mymaster",
                )?;
                path = &path.trim_start_matches('/')[service.len()..];
                Some(decode_text(service))
            }
            "cluster" => None,
            "" if !hosts.contains(',') => None,
            _ => return Err(URL_FORMS),
        };
        let create = |credentials: &str, host: &str, path: &str| {
            create_info(&format!("{scheme}://{credentials}{}{path}", host.trim()))
        };
        let sentinel_credentials = sentinel_password
            .map(|password| format!("{}:{password}@", sentinel_username.unwrap_or_default()))
            .unwrap_or_default();
        let create_seed = |host: &str| match sentinel_service {
            Some(_) if !host.contains(':') => {
                create(&sentinel_credentials, &format!("{host}:26379"), "")
            }
            Some(_) => create(&sentinel_credentials, host, ""),
            None => create(credentials, host, path),
        };
        let parsed = Self {
            seeds: hosts.split(',').map(create_seed).collect::<Checked<_>>()?,
            template: create(credentials, hosts.split(',').next().unwrap_or_default(), path)?,
            sentinel_service,
            tls_files: [ca_file, cert_file, key_file].map(|file| file.map(decode_text)),
        };
        parsed.create_client(parsed.template.clone())?;
        Ok(parsed)
    }

    pub fn create_node_info(&self, (node_host, node_port): &NodeAddress) -> ConnectionInfo {
        let mut address = self.template.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut address
        {
            // A node that does not know its own host is on the seed's.
            if !matches!(node_host.as_str(), "" | "?") {
                node_host.clone_into(host);
            }
            *port = *node_port;
        }
        self.template.clone().set_addr(address)
    }

    /// Reads the certificates again each time, since they may have been renewed.
    pub fn create_client(&self, info: ConnectionInfo) -> Checked<Client> {
        if matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
            // rustls needs a provider, and this fails only if the application has chosen one.
            #[allow(
                deprecated,
                reason = "the other provider needs a long C build; an application can install it first"
            )]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        let read_file = |index: usize, error| {
            self.tls_files[index].as_ref().map(std::fs::read).transpose().map_err(|_| error)
        };
        let root_cert = read_file(0, "its ca_file cannot be read")?;
        let client_tls = match (
            read_file(1, "its cert_file cannot be read")?,
            read_file(2, "its key_file cannot be read")?,
        ) {
            (Some(client_cert), Some(client_key)) => {
                Some(ClientTlsConfig { client_cert, client_key })
            }
            (None, None) if root_cert.is_none() => {
                return Client::open(info).map_err(|_| URL_FORMS);
            }
            (None, None) => None,
            _ => return Err("it needs cert_file and key_file together"),
        };
        Client::build_with_tls(info, TlsCertificates { client_tls, root_cert }).map_err(
            |_| "its ca_file, cert_file and key_file need a rediss scheme, and must be in PEM format",
        )
    }
}
