use axum::routing::get;
use axum::{Router, body::Body};
use http::Request;
use tower::ServiceExt;

use crate::http::{create_layer, send_line};

fn is_charged(pattern: &str, exempt: &str, path: &str) -> bool {
    let (layer, _) =
        create_layer(&format!("exempt=[{exempt}]\nrule=[{{path='{pattern}', rate='1/h'}}]"));
    send_line(&layer, &format!("GET {path}"));
    layer.counts().any(|counts| counts.granted == 1)
}

#[test]
fn patterns_match_spring_table() {
    let mut lines = include_str!("data/ant.txt").lines();
    let paths: Vec<_> = lines.next().unwrap().split(' ').collect();
    assert_eq!(lines.clone().count(), 26);
    for (row, pattern) in lines.map(|line| line.split_once(' ').unwrap()) {
        for (path, spring) in paths.iter().zip(row.chars().map(|mark| mark == 'Y')) {
            // Final and doubled slashes may match more here, and never less.
            let deliberate =
                [path, pattern].iter().any(|text| text.contains("//") || text.ends_with('/'));
            let here = is_charged(pattern, "", path);
            assert!(
                here == spring || (here && deliberate),
                "{pattern} on {path}: Spring says {spring}"
            );
        }
    }
}

#[test]
fn no_spelling_escapes_its_rule() {
    let spellings = "/get/a%2Fb /get/;a /get/.. /get/%zz /get/1/ //get/1 /%67et/1 /get;v=1/1 /x/../get/1 /x/%2e%2e/get%2f1";
    spellings.split(' ').for_each(|path| assert!(is_charged("/get/{id}", "", path), "{path}"));
    assert!(
        is_charged("/a/{x}/b", "", "/a//b")
            && is_charged("/café", "", "/caf%c3%a9")
            && is_charged("/**", "'/a'", "*")
    );
    assert!(!is_charged("/get/{id}", "", "/get/") && !is_charged("/f/{*rest}", "", "/f"));
}

#[test]
fn path_is_exempt_only_if_every_variant_is() {
    let exempt = "'health', '/static/**'";
    ["/health", "/static/a%20b"].iter().for_each(|path| assert!(!is_charged("/**", exempt, path)));
    ["/%68ealth", "/health/", "/static/../api", "/static/%2e%2e%2fapi"]
        .iter()
        .for_each(|path| assert!(is_charged("/**", exempt, path)));
}

#[test]
fn long_paths_neither_backtrack_nor_multiply() {
    assert!(!is_charged("/**/a/**/a/**/a/**/a/**/b", "", &"/a".repeat(30_000)));
    let (layer, _) = create_layer("rule=[{path='/a', rate='1/s'}]");
    assert_eq!(
        send_line(&layer, &format!("GET {}/", "/%41;x//.%2F/./b".repeat(3_000))).status(),
        414
    );
}

#[tokio::test]
async fn nested_axum_route_is_charged_once() {
    let routes = ["/a/{x}/b", "/get/{id}", "/f/{*rest}", "/v{n}/b", "/b/"];
    let rules = routes.map(|route| format!("{{path='/api{route}', rate='1000000/s'}}")).join(",");
    let (layer, _) = create_layer(&format!("exempt=['/api/health']\nrule=[{rules}]"));
    let add =
        |router: Router, (index, route)| router.route(route, get(async move || [("route", index)]));
    let app = Router::new()
        .nest("/api", routes.into_iter().enumerate().fold(Router::new(), add).layer(layer.clone()));
    let pieces = [
        "a", "b", "get", "f", "v1", "", ".", "..", ";a", "%2F", "%zz", "%2e%2e", "%61", "health",
        "%0A", "%ff",
    ];
    let (mut random, mut served) = (fastrand::Rng::with_seed(5), 0);
    for _ in 0..20_000 {
        let path = (0..random.usize(1..5))
            .fold("/api".to_owned(), |path, _| path + "/" + pieces[random.usize(..pieces.len())]);
        let before: Vec<_> = layer.counts().collect();
        let response =
            app.clone().oneshot(Request::get(&path).body(Body::empty()).unwrap()).await.unwrap();
        if let Some(route) = response.headers().get("route") {
            let route: usize = route.to_str().unwrap().parse().unwrap();
            assert_eq!(
                layer.counts().nth(route).unwrap().granted,
                before[route].granted + 1,
                "{path}"
            );
            served += 1;
        }
    }
    assert!(served > 500);
}
