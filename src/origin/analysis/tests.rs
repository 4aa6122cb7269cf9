use itertools::Itertools;

use super::*;
use crate::origin::mysql::DIALECT;

/// Each table with its columns. A column's first letter gives its type, and a capital means an index.
const TABLES: [(&str, &str); 5] = [
    ("users", "Id Temail tname iteam ideleted"),
    ("follows", "Ifollower Ifollowee"),
    ("posts", "Id Iauthor ttitle iviews"),
    ("teams", "Id tname"),
    ("odd", "oday gname Bcode"),
];
const VIEWS: [(&str, &str, Option<&str>); 4] = [
    (
        "active",
        "id email",
        Some(
            "select `app`.`users`.`id` AS `a`,`app`.`users`.`email` AS `b` from `app`.`users` where (`app`.`users`.`deleted` = 0)",
        ),
    ),
    ("secret", "id", None),
    ("calling", "id", Some("select `app`.`f`(1) AS `id`")),
    ("over_hidden", "id", Some("select `app`.`hidden`.`id` AS `id` from `app`.`hidden` where (1 xor 0)")),
];

fn name(name: &str) -> RelationName {
    RelationName { schema: "app".into(), name: name.into() }
}

fn relation(wanted: &RelationName) -> Option<Relation> {
    let column = |word: &str| {
        let text =
            |collation: &str, is_foldable| ColumnType::Text { collation: collation.into(), is_foldable };
        let kind = match &*word[..1].to_lowercase() {
            "i" => ColumnType::Integer,
            "t" => text("ci", true),
            "g" => text("german", false),
            "b" => ColumnType::Binary,
            _ => ColumnType::Other,
        };
        let name = if word == "Id" { "id" } else { &word[1..] };
        Column { name: name.into(), kind, is_indexed: word.starts_with(char::is_uppercase) }
    };
    let table = TABLES.iter().find(|(table, _)| name(table) == *wanted);
    let view = VIEWS.iter().find(|(view, ..)| name(view) == *wanted);
    table.map(|(_, columns)| Relation::Table(columns.split(' ').map(column).collect())).or(view.map(
        |(_, columns, definition)| Relation::View {
            definition: definition.map(Into::into),
            columns: columns.split(' ').map_into().collect(),
        },
    ))
}

fn try_analysis(key: &str, sql: &str, has_exact_keys: bool) -> Result<Analysis, Stop> {
    let mut catalog =
        Catalog { default_schema: "app".into(), functions: ["f".into()].into(), ..Catalog::default() };
    let statement = Statement { sql, key: &key.parse().unwrap(), has_exact_keys };
    loop {
        match analyse(&statement, &catalog, &DIALECT) {
            Err(Stop::LookUp(name)) => drop(catalog.relations.insert(name.clone(), relation(&name))),
            analysis => return analysis,
        }
    }
}

/// For each occurrence: its tied columns, with `~` under a collation; its join; or `*` for a purge.
fn summary(analysis: &Analysis) -> String {
    let ties = |ties: &[Tie]| {
        ties.iter()
            .map(|tie| format!("{}{}", tie.column, tie.collation.as_ref().map_or("", |_| "~")))
            .join("+")
    };
    let reach = |dependency: &Dependency| match &dependency.reach {
        Reach::Tied(tied) => ties(tied),
        Reach::Joined { column, through, on, ties: tied } => {
            format!("{column}>{}.{on}>{}", through.name, ties(tied))
        }
        Reach::Everything(_) => "*".into(),
    };
    analysis
        .dependencies
        .iter()
        .map(|dependency| format!("{}:{}", dependency.table.name, reach(dependency)))
        .join(" ")
}

#[track_caller]
fn assert_reaches(cases: &[(&str, &str)]) {
    for (sql, expected) in cases {
        assert_eq!(summary(&try_analysis("k:{u:int}:{t}", sql, false).unwrap()), *expected, "{sql}");
    }
}

#[test]
fn equalities_tie_rows_to_keys() {
    assert_reaches(&[
        ("SELECT COUNT(*) FROM posts WHERE (:u = author) AND views > 1", "posts:author"),
        ("SELECT id FROM users WHERE email = :t AND team = :u", "users:team+email~"),
        ("SELECT title FROM posts WHERE author = :u ORDER BY id LIMIT 20 OFFSET :t", "posts:author"),
        ("SELECT 1 FROM users u, posts p WHERE p.author = u.id AND u.id = :u", "users:id posts:author"),
        ("SELECT 1 FROM users JOIN teams USING (id) WHERE id = :u", "users:id teams:id"),
        (
            "SELECT (SELECT COUNT(*) FROM posts WHERE author = u.id) FROM users u WHERE id = :u",
            "users:id posts:author",
        ),
        ("SELECT email FROM active WHERE id = :u", "users:id"),
        (
            "SELECT n FROM (SELECT author, COUNT(*) n FROM posts GROUP BY author) d WHERE author = :u",
            "posts:author",
        ),
        (
            "SELECT 1 FROM (SELECT id FROM users UNION SELECT author FROM posts) d WHERE id = :u",
            "users:id posts:author",
        ),
        ("WITH mine AS (SELECT * FROM posts WHERE author = :u) SELECT MAX(views) FROM mine", "posts:author"),
        ("SELECT 1 FROM odd WHERE code = :t", "odd:code"),
    ]);
}

#[test]
fn a_table_one_join_away_is_reached_through_an_index() {
    let feed = "follows:follower posts:author>follows.followee>follower";
    let feed_first = "posts:author>follows.followee>follower follows:follower";
    assert_reaches(&[
        ("SELECT 1 FROM follows f JOIN posts p ON p.author = f.followee WHERE f.follower = :u", feed),
        (
            "SELECT 1 FROM posts WHERE author IN (SELECT followee FROM follows WHERE follower = :u)",
            feed_first,
        ),
        (
            "SELECT 1 FROM posts WHERE EXISTS (SELECT * FROM follows WHERE followee = author AND follower = :u)",
            feed_first,
        ),
        ("SELECT 1 FROM users u JOIN teams t ON t.id = u.team WHERE u.id = :u", "users:id teams:*"),
        (
            "SELECT 1 FROM follows f JOIN posts p ON p.author = f.followee JOIN teams t ON t.id = p.id WHERE follower = :u",
            &format!("{feed} teams:*"),
        ),
    ]);
}

#[test]
fn a_filter_that_does_not_simply_restrict_ties_nothing() {
    assert_reaches(&[
        ("SELECT 1 FROM posts WHERE author = :u OR views = 1", "posts:*"),
        ("SELECT 1 FROM posts WHERE NOT author = :u", "posts:*"),
        ("SELECT 1 FROM posts WHERE author >= :u", "posts:*"),
        ("SELECT 1 FROM posts WHERE views = 1 || views = 2 AND author = :u", "posts:*"),
        ("SELECT 1 FROM posts WHERE views XOR id AND author = :u", "posts:*"),
        ("SELECT 1 FROM users u LEFT JOIN posts p ON u.id = :u AND p.author = :u", "users:* posts:author"),
        ("SELECT 1 FROM users u RIGHT JOIN posts p ON u.id = p.author AND p.author = :u", "users:* posts:*"),
        ("SELECT 1 FROM users WHERE NOT EXISTS (SELECT 1 FROM posts WHERE users.id = :u)", "users:* posts:*"),
        (
            "SELECT 1 FROM users WHERE EXISTS (SELECT COUNT(*) FROM posts WHERE users.id = :u)",
            "users:* posts:*",
        ),
        ("SELECT 1 FROM users WHERE id = :u AND id NOT IN (SELECT author FROM posts)", "users:id posts:*"),
        ("SELECT 1 FROM posts a JOIN posts b ON b.views > a.views WHERE a.id = :u", "posts:id posts:*"),
        ("SELECT 1 FROM (SELECT * FROM posts ORDER BY views LIMIT 5) d WHERE author = :u", "posts:*"),
        ("SELECT r FROM (SELECT id, RANK() OVER (ORDER BY views) r FROM posts) d WHERE id = :u", "posts:*"),
        ("SELECT n FROM (SELECT author, SUM(views) n FROM posts) d WHERE author = :u", "posts:*"),
        ("SELECT 1 FROM (SELECT id, MAX(views) FROM posts GROUP BY author) d WHERE id = :u", "posts:*"),
        (
            "SELECT 1 FROM (SELECT author FROM posts GROUP BY author WITH ROLLUP) d WHERE author = :u",
            "posts:*",
        ),
        ("SELECT id FROM users WHERE id = :u UNION SELECT id FROM posts", "users:id posts:*"),
        (
            "SELECT 1 FROM (SELECT id FROM users UNION SELECT title FROM posts) d WHERE id = :u",
            "users:* posts:*",
        ),
    ]);
}

#[test]
fn no_operator_hides_an_or_that_follows_it() {
    let terms = [
        "views DIV 2",
        "views MOD 2",
        "BINARY title",
        "title = BINARY 'a'",
        "title REGEXP 'a'",
        "title NOT RLIKE 'a'",
        "title LIKE 'a' ESCAPE '!'",
        "title COLLATE utf8mb4_bin",
        "title = _utf8mb4 'a'",
        "title -> '$.a'",
        "title ->> '$.a'",
        "1 MEMBER OF (title)",
        "NOW() - INTERVAL views DAY",
        "views BETWEEN 1 AND 2",
        "views <=> 1",
        "views && id",
        "views IS NOT NULL",
        "NOT views",
        "!views",
        "~views",
        "-views",
    ];
    let is_tied = |term: &&str| {
        let sql = format!("SELECT 1 FROM posts WHERE author = :u AND {term} OR id = 1");
        summary(&try_analysis("k:{u:int}", &sql, false).unwrap()) != "posts:*"
    };
    assert_eq!(terms.into_iter().filter(is_tied).collect_vec(), [""; 0]);
}

#[test]
fn a_name_means_what_it_means_to_the_server() {
    assert_reaches(&[
        ("WITH users AS (SELECT author AS id FROM posts) SELECT 1 FROM users WHERE id = :u", "posts:author"),
        ("WITH users AS (SELECT team AS id FROM users) SELECT 1 FROM users WHERE id = :u", "users:team"),
        ("WITH users AS (SELECT 1) SELECT 1 FROM app.users WHERE id = :u", "users:id"),
        ("WITH users AS (SELECT 1) SELECT 1 FROM active WHERE id = :u", "users:id"),
        ("SELECT 1 FROM posts users WHERE users.id = :u", "posts:id"),
        ("SELECT (SELECT 1 FROM posts WHERE id = :u) FROM users", "users:* posts:id"),
        ("SELECT 1 FROM (SELECT views AS author FROM posts) d WHERE author = :u", "posts:views"),
        ("SELECT views AS team FROM posts WHERE id = :u ORDER BY team", "posts:id"),
    ]);
}

#[test]
fn types_that_compare_loosely_tie_nothing_and_the_reason_gives_the_fix() {
    for (sql, fix) in [
        ("SELECT 1 FROM users WHERE id = :t", "write {t:int}"),
        ("SELECT 1 FROM users WHERE email = :u", "write {u}"),
        ("SELECT 1 FROM odd WHERE day = :t", "an integer, text or binary"),
        ("SELECT 1 FROM odd WHERE name = :t", "under german"),
        (
            "SELECT 1 FROM teams t JOIN users u ON t.id = u.team WHERE u.id = :u",
            "CREATE INDEX team ON app.users (team)",
        ),
        ("SELECT 1 FROM teams t JOIN users u ON t.id = u.email WHERE u.id = :u", "not both integers"),
    ] {
        let reach = &try_analysis("k:{u:int}:{t}", sql, false).unwrap().dependencies[0].reach;
        assert!(matches!(reach, Reach::Everything(why) if why.contains(fix)), "{sql}: {reach:?}");
    }
}

#[test]
fn a_table_route_matches_text_exactly_unless_its_view_merges_rows() {
    let reach = |from: &str| {
        summary(&try_analysis("k:{t}", &format!("SELECT 1 FROM {from} WHERE email = :t"), true).unwrap())
    };
    assert_eq!(
        ["active", "(SELECT DISTINCT email FROM users) d"].map(reach),
        ["users:email", "users:email~"]
    );
}

#[test]
fn only_the_columns_that_are_used_are_read() {
    for (sql, expected) in [
        ("SELECT name FROM users WHERE id = :u ORDER BY team", "id name team"),
        ("SELECT 1 FROM active WHERE id = :u", "deleted id"),
        ("SELECT 1 FROM (SELECT DISTINCT id, name FROM users) d", "id name"),
        ("SELECT 1 FROM (SELECT id, name FROM users ORDER BY 2 LIMIT 1) d", "id name"),
        (
            "SELECT CASE WHEN team THEN \"name\" END, SUM(id) OVER (ORDER BY email) FROM users",
            "email id name team",
        ),
        ("SELECT NOT EXISTS (SELECT * FROM teams WHERE id = team), (SELECT email) FROM users", "email team"),
        ("SELECT r FROM (SELECT team AS t, RANK() OVER (ORDER BY t) r FROM users) d", "team"),
        ("SELECT n FROM (SELECT team AS t, (SELECT 1 FROM teams WHERE id = t) n FROM users) d", "team"),
        ("SELECT * FROM teams", "id name"),
    ] {
        let analysis = try_analysis("k:{u:int}", sql, false).unwrap();
        assert_eq!(analysis.dependencies[0].columns.as_ref().unwrap().iter().join(" "), expected, "{sql}");
    }
}

#[test]
fn what_is_not_followed_purges_for_every_table_that_it_names() {
    for sql in [
        "WITH RECURSIVE r (n) AS (SELECT 1 UNION SELECT n + 1 FROM r, active) SELECT NOW() FROM r, posts",
        "SELECT NOW() FROM app.posts NATURAL JOIN active",
        "SELECT NOW() FROM posts, active WHERE title SOUNDS LIKE email AND author = :u",
    ] {
        let analysis = try_analysis("k:{u:int}", sql, false).unwrap();
        assert_eq!(summary(&analysis), "posts:* users:*", "{sql}");
        assert!(analysis.dependencies.iter().all(|dependency| dependency.columns.is_none()));
        assert_eq!((analysis.views, analysis.volatile), ([name("active")].into(), ["NOW".into()].into()));
    }
}

#[test]
fn what_hides_its_reads_is_refused() {
    for rest in ["", " WHERE 1 XOR 0"] {
        let refusal = |sql: &str| try_analysis("k", &format!("{sql}{rest}"), false).unwrap_err();
        for sql in ["SELECT F(1) FROM users", "SELECT other.g() FROM users", "SELECT id FROM calling"] {
            assert!(matches!(refusal(sql), Stop::Hidden(why) if why.contains("stored function")), "{sql}");
        }
        assert!(matches!(refusal("SELECT 1 /*M! , (SELECT 1 FROM posts) */ FROM users"), Stop::Hidden(_)));
        assert_eq!(refusal("SELECT id FROM secret"), Stop::Unreadable(name("secret")));
        assert_eq!(refusal("SELECT id FROM over_hidden"), Stop::Unreadable(name("hidden")));
    }
}
