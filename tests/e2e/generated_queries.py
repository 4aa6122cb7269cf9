"""Queries and transactions made from a seed, for `test_watch_property.py`.

A query is composed of four kinds of part: sources of rows, one filter that uses the key, joins, and a
result. Every table has the same columns, and every source gives those columns with a unique `id`, so
any part fits any other. Results hold only integers, and every LIMIT has a total order, so that a query
has just one right answer.
"""

import itertools
import re
from dataclasses import dataclass

TABLES = ["ants", "bees", "cats", "dogs", "eels", "foxes"]
# `n` has no index, no query reads `note`, and `tag` ignores case, accents and spaces at its end.
DEFINITION = "id INT PRIMARY KEY, a INT, b INT, n INT, tag VARCHAR(9), note INT, KEY (a), KEY (b), KEY (tag)"
# Few values, so that most joins find rows and most changes alter some answer.
IDS = range(1, 9)
NUMBERS = range(1, 6)
TAGS = ["ann", "ANN", "ánn", "ann ", "bob", "Bob", "cy", "di"]
TAG_KEYS = ["ann", "ÁNN", "BOB", "cy", "Di"]
CAPTURE = re.compile(r":(\w+)")


@dataclass
class Route:
    name: str
    # The part that the route was made to show. It may have others.
    kind: str
    template: str
    settings: dict
    # Gives the rows that a key must hold, with a `?` for each parameter.
    sql: str
    # Each key, with its parameters.
    keys: dict[str, list]
    tables: set[str]


SOURCES, FILTERS, JOINS, RESULTS = [], [], [], []


def part(family):
    def register(method):
        family.append(method)
        return method

    return register


class Query:
    """Composes one query. It has the part `wanted`, and most of its other parts are the plainest ones."""

    def __init__(self, rng, name, wanted):
        self.rng, self.name, self.wanted, self.kind = rng, name, wanted, wanted.__name__
        self.deck = itertools.cycle(rng.sample(TABLES, len(TABLES)))
        self.numbers = itertools.count()
        self.tables, self.views, self.common_tables = set(), [], {}
        self.is_in_view = False
        self.is_text = wanted is Query.text_key or rng.random() < 0.15
        self.captures = {"k": TAG_KEYS if self.is_text else NUMBERS}
        self.key_column = "tag" if self.is_text else rng.choice(["id", "a", "a", "b", "b"])
        self.joined, self.conditions, self.outputs = "", [], []

    def query_route(self):
        self.joined, self.first = self.aliased()
        self.output(self.first)
        self.choose(FILTERS)(self)
        if self.wanted in JOINS or self.rng.random() < 0.3:
            self.choose(JOINS, plainness=0)(self)
        sql = self.choose(RESULTS)(self)
        if self.common_tables:
            sql = (
                f"WITH {', '.join(f'{name} AS ({body})' for name, body in self.common_tables.items())} {sql}"
            )
        return self.route({"query": sql, "rows": "all"}, sql)

    def table_route(self):
        """A `table` route on a view of the wanted source."""
        self.kind, self.captures = "table_route", {"id": NUMBERS}
        view = self.view()
        settings = {"table": view, "select": ["a", "b", "n"], "missing_ttl": "1h"}
        return self.route(settings, f"SELECT a, b, n FROM {view} WHERE id = :id")

    def route(self, settings, sql):
        fields = (name if values is TAG_KEYS else f"{name}:int" for name, values in self.captures.items())
        keys = {}
        for values in itertools.product(*self.captures.values()):
            captured = dict(zip(self.captures, values, strict=True))
            keys[":".join([self.name, *map(str, values)])] = [captured[name] for name in CAPTURE.findall(sql)]
        template = self.name + "".join(f":{{{field}}}" for field in fields)
        return Route(self.name, self.kind, template, settings, CAPTURE.sub("?", sql), keys, self.tables)

    def choose(self, family, plainness=0.8):
        if self.wanted in family:
            chosen, self.wanted = self.wanted, None
            return chosen
        return family[0] if self.rng.random() < plainness else self.rng.choice(family)

    def source(self):
        return self.choose(SOURCES, plainness=0.88)(self)

    def aliased(self, source=None):
        alias = f"x{next(self.numbers)}"
        return f"{source or self.source()} {alias}", alias

    def column(self):
        return self.rng.choice(["id", "a", "a", "b", "b", "n"])

    def output(self, alias):
        self.outputs += [f"{alias}.{column}" for column in [self.rng.choice(["id", "a", "b"]), "n"]]

    def equal(self, left, right):
        return " = ".join(self.rng.sample([left, right], 2))

    def keyed(self, alias):
        return self.equal(f"{alias}.{self.key_column}", ":k")

    def noise(self, alias):
        """A condition that has nothing to do with the key."""
        tests = ["n > 2", "n < 4", "a <> 2", "b IS NOT NULL", "b IN (1, 2, 4)", "tag <> 'bob'"]
        return f"{alias}.{self.rng.choice(tests)}"

    def link(self, alias, to=None):
        """An equality with a column of the first source, which is often the one that the key filters."""
        to = to or self.rng.choice([self.key_column, self.key_column, "a", "b", "n", "tag"])
        return self.equal(f"{alias}.{'tag' if to == 'tag' else self.column()}", f"{self.first}.{to}")

    def add_join(self, operator, condition, source=None):
        """Joins another source. `condition` makes the ON from its alias."""
        source, alias = self.aliased(source)
        self.joined += f" {operator} {source} ON {condition(alias)}"
        self.output(alias)
        return alias

    def subquery(self, select, condition):
        """The alias of its source fills the `{}` in `select`, and `condition` makes the WHERE from it."""
        source, alias = self.aliased()
        return f"(SELECT {select.format(alias)} FROM {source} WHERE {condition(alias)})"

    def add_not_in(self, column, subquery):
        # MariaDB's answer to `NULL NOT IN` depends on the earlier runs of a prepared statement.
        self.conditions += [f"{self.first}.{column} IS NOT NULL", f"{self.first}.{column} NOT IN {subquery}"]

    def keyed_link(self, alias):
        return f"{self.link(alias, self.rng.choice('ab'))} AND {self.keyed(alias)}"

    def keyed_outside(self, alias):
        return f"{self.link(alias)} AND {self.keyed(self.first)}"

    def keyed_exists(self):
        condition = self.rng.choice([self.keyed_link, self.keyed_outside])
        # The OFFSET keeps MariaDB from rewriting it as IN, which can make a second run lose a column.
        return f"EXISTS {self.subquery('1', lambda alias: f'{condition(alias)} LIMIT 1 OFFSET 0')}"

    # Sources. Each gives what may stand in a FROM.

    @part(SOURCES)
    def table(self):
        # A query seldom reads a table twice, or one use of it that purges would hide mistakes in the other.
        table = next(self.deck)
        self.tables.add(table)
        return table

    def swapping_select(self):
        source, x = self.aliased()
        return f"SELECT id, b AS a, a AS b, n, tag FROM {source} WHERE {self.noise(x)}"

    @part(SOURCES)
    def swapped_columns(self):
        return f"({self.swapping_select()})"

    @part(SOURCES)
    def limit_in_subquery(self):
        source, _ = self.aliased()
        return f"(SELECT id, a, b, n, tag FROM {source} ORDER BY {self.rng.choice('abn')}, id LIMIT 4)"

    @part(SOURCES)
    def window_in_subquery(self):
        source, x = self.aliased()
        window = self.rng.choice([f"ORDER BY {x}.n", f"PARTITION BY {x}.n ORDER BY id", "ORDER BY a, b"])
        rank = f"CAST(RANK() OVER ({window}) AS SIGNED)"
        return f"(SELECT id, a, b, {rank} AS n, tag FROM {source})"

    @part(SOURCES)
    def aggregate_in_subquery(self):
        (source, x), by = self.aliased(), self.rng.choice("ab")
        columns = f"MIN({x}.id) AS id, {x}.{by} AS a, MAX({x}.n) AS b, COUNT(*) AS n, MIN({x}.tag) AS tag"
        return f"(SELECT {columns} FROM {source} GROUP BY {x}.{by})"

    @part(SOURCES)
    def union_in_subquery(self):
        (left, _), (right, _) = self.aliased(), self.aliased()
        union = self.rng.choice(["UNION", "UNION ALL"])
        return (
            f"(SELECT id, a, b, n, tag FROM {left} WHERE id % 2 = 0 "
            f"{union} SELECT id, b, a, n, tag FROM {right} WHERE id % 2 = 1)"
        )

    @part(SOURCES)
    def join_in_subquery(self):
        (left, x), (right, y) = self.aliased(), self.aliased()
        joined = f"{left} {self.rng.choice(['JOIN', 'LEFT JOIN'])} {right} ON {y}.id = {x}.{self.column()}"
        return f"(SELECT {x}.id, {x}.a, {y}.b, {y}.n, {x}.tag FROM {joined})"

    @part(SOURCES)
    def column_read_through_its_alias(self):
        (source, x), (counted, y) = self.aliased(), self.aliased()
        count = f"(SELECT COUNT(*) FROM {counted} WHERE {y}.a < {x}_n)"
        # Without a LIMIT, MariaDB merges the subquery into its parent and loses the alias.
        return f"(SELECT id, a, b, {x}.n AS {x}_n, {count} AS n, tag FROM {source} LIMIT 1000)"

    @part(SOURCES)
    def view(self):
        was_in_view, self.is_in_view = self.is_in_view, True
        select = self.swapping_select()
        self.is_in_view = was_in_view
        name = f"{self.name}_view{len(self.views)}"
        self.views.append(f"CREATE VIEW {name} AS {select}")
        return name

    @part(SOURCES)
    def common_table_with_a_tables_name(self):
        name = self.table()
        if self.is_in_view or name in self.common_tables:
            return name
        table = self.rng.choice([name, self.table()])
        self.common_tables[name] = f"SELECT id, b AS a, n AS b, a AS n, tag FROM {table}"
        return name

    # Filters. Each uses the key, and only some of them tie the first source's rows to it.

    @part(FILTERS)
    def equality(self):
        self.conditions += [self.keyed(self.first), *[self.noise(self.first)] * self.rng.randrange(2)]

    @part(FILTERS)
    def text_key(self):
        self.conditions.append(self.keyed(self.first))

    @part(FILTERS)
    def two_captures(self):
        self.captures["j"] = [1, 2]
        other = self.rng.choice([self.first, self.add_join("JOIN", self.link)])
        self.conditions += [self.keyed(self.first), f"{other}.n {self.rng.choice('=>')} :j"]

    @part(FILTERS)
    def either(self):
        other = self.rng.choice([f"{self.first}.n = 2", f"{self.first}.n > 3", f"{self.first}.id = 3"])
        self.conditions.append(f"({' OR '.join(self.rng.sample([self.keyed(self.first), other], 2))})")

    @part(FILTERS)
    def either_without_parentheses(self):
        """A parser that gives one of these operators too much of the text would not see the OR."""
        x = self.first
        tests = self.rng.sample(
            [f"{x}.n DIV 2 < 2", f"BINARY {x}.tag <> 'ann'", f"{x}.tag REGEXP 'n|b|c'"], 3
        )
        self.conditions.append(f"{self.keyed(x)} AND {' AND '.join(tests)} OR {x}.n > 3")

    @part(FILTERS)
    def in_range(self):
        self.conditions.append(
            f"{self.first}.{self.key_column} {self.rng.choice(['<', '<=', '>=', '<>'])} :k"
        )

    @part(FILTERS)
    def equality_in_expression(self):
        forms = ["NOT ({})", "({}) IS NOT TRUE", "({}) = 0", "CASE WHEN {} THEN 0 ELSE 1 END = 1"]
        self.conditions.append(self.rng.choice(forms).format(self.keyed(self.first)))

    @part(FILTERS)
    def key_equals_an_aggregate(self):
        (source, x), y = self.aliased(), f"x{next(self.numbers)}"
        most = f"MAX({x}.{self.key_column}) AS {self.key_column}"
        groups = f"(SELECT {x}.n % 2 AS odd, COUNT(*) AS n, {most} FROM {source} GROUP BY odd)"
        self.joined += f" JOIN {groups} {y} ON {self.keyed(y)}"
        self.outputs.append(f"{y}.n")

    @part(FILTERS)
    def left_join_filtering_the_kept_side_in_on(self):
        self.add_join("LEFT JOIN", self.keyed_outside)

    @part(FILTERS)
    def left_join_filtering_the_optional_side_in_on(self):
        self.add_join("LEFT JOIN", self.keyed_link)

    @part(FILTERS)
    def right_join_filtering_in_on(self):
        self.add_join("RIGHT JOIN", self.rng.choice([self.keyed_link, self.keyed_outside]))

    @part(FILTERS)
    def outer_join_filtering_in_where(self):
        self.conditions.append(
            self.keyed(self.add_join(self.rng.choice(["LEFT JOIN", "RIGHT JOIN"]), self.link))
        )

    @part(FILTERS)
    def key_under_in(self):
        self.conditions.append(f"{self.first}.{self.column()} IN {self.subquery('{}.n', self.keyed)}")

    @part(FILTERS)
    def key_under_not_in(self):
        self.add_not_in(self.column(), self.subquery("{}.id", self.keyed))

    @part(FILTERS)
    def key_under_exists(self):
        self.conditions.append(self.keyed_exists())

    @part(FILTERS)
    def key_under_not_exists(self):
        self.conditions.append(f"NOT {self.keyed_exists()}")

    @part(FILTERS)
    def key_under_a_count(self):
        count = self.subquery("COUNT(*)", self.rng.choice([self.keyed_link, self.keyed_outside]))
        self.conditions.append(f"{count} = 0")

    @part(FILTERS)
    def key_under_exists_of_a_count(self):
        """A count gives a row whatever its WHERE says."""
        self.conditions.append(f"EXISTS {self.subquery('COUNT(*)', self.keyed_outside)}")

    # Joins. Each brings in one more source.

    @part(JOINS)
    def join_on_the_key(self):
        self.add_join("JOIN", lambda alias: self.link(alias, self.key_column))

    @part(JOINS)
    def one_join_away(self):
        to = self.rng.choice([column for column in ["a", "b", "tag"] if column != self.key_column])
        self.add_join(self.rng.choice(["JOIN", "LEFT JOIN"]), lambda alias: self.link(alias, to))

    @part(JOINS)
    def two_joins_away(self):
        middle = self.add_join(self.rng.choice(["JOIN", "LEFT JOIN"]), self.link)
        self.add_join("LEFT JOIN", lambda alias: f"{alias}.{self.column()} = {middle}.{self.column()}")

    @part(JOINS)
    def join_in_where(self):
        source, alias = self.aliased()
        self.joined += f", {source}"
        self.conditions.append(self.link(alias))
        self.output(alias)

    @part(JOINS)
    def join_using(self):
        if " ON " in self.joined:
            return self.join_on_the_key()  # the column's name would be ambiguous
        source, alias = self.aliased()
        column = self.rng.choice([self.key_column, "a", "b"])
        self.joined += f" {self.rng.choice(['JOIN', 'LEFT JOIN'])} {source} USING ({column})"
        self.output(alias)

    @part(JOINS)
    def join_on_either_or_range(self):
        def either(alias):
            return f"{self.link(alias)} OR {alias}.id = 2"

        self.add_join("JOIN", self.rng.choice([either, lambda alias: self.link(alias).replace("=", "<")]))

    @part(JOINS)
    def outer_join(self):
        operator = self.rng.choice(["LEFT JOIN", "RIGHT JOIN"])
        self.add_join(operator, lambda alias: f"{self.link(alias)} AND {self.noise(alias)}")

    @part(JOINS)
    def self_join(self):
        self.add_join(self.rng.choice(["JOIN", "LEFT JOIN"]), self.link, self.rng.choice(sorted(self.tables)))

    @part(JOINS)
    def alias_with_a_tables_name(self):
        source, alias = self.source(), self.rng.choice(TABLES)
        self.joined += f" JOIN {source} {alias} ON {self.link(alias)}"
        self.output(alias)

    @part(JOINS)
    def anti_join(self):
        if self.rng.random() < 0.5:
            self.conditions.append(f"NOT EXISTS {self.subquery('*', self.link)}")
        else:
            self.conditions.append(f"{self.add_join('LEFT JOIN', self.link)}.n IS NULL")

    @part(JOINS)
    def not_in(self):
        # One NULL among the subquery's rows empties the answer of every key.
        subquery = self.subquery("{}.a", lambda alias: f"{alias}.id < 4")
        self.add_not_in("a" if self.is_text else self.key_column, subquery)

    @part(JOINS)
    def semi_join(self):
        column = self.rng.choice([self.key_column, "a", "b"])
        subquery = self.subquery("{}.tag" if column == "tag" else "{}.b", self.noise)
        forms = [f"{self.first}.{column} IN {subquery}", f"EXISTS {self.subquery('*', self.link)}"]
        self.conditions.append(self.rng.choice(forms))

    @part(JOINS)
    def correlated_subquery(self):
        select = self.rng.choice(["COUNT(*)", "MAX({}.n)", "CAST(SUM({}.b) AS SIGNED)"])
        self.outputs.append(self.subquery(select, self.link))

    # Results. Each gives the whole SELECT.

    def select(self, outputs):
        columns = ", ".join(f"{output} AS out{n}" for n, output in enumerate(outputs))
        return f"SELECT {columns} FROM {self.joined} WHERE {' AND '.join(self.conditions) or 'TRUE'}"

    @part(RESULTS)
    def rows(self):
        return self.select(self.outputs)

    @part(RESULTS)
    def count(self):
        return self.select(["COUNT(*)", f"COUNT({self.outputs[-1]})"])

    @part(RESULTS)
    def groups(self):
        return f"{self.select([self.outputs[0], 'COUNT(*)', f'MAX({self.outputs[-1]})'])} GROUP BY 1"

    @part(RESULTS)
    def pages(self):
        self.captures["page"] = [0, 1]
        order = ", ".join(f"out{n}" for n in range(len(self.outputs)))
        return f"{self.rows()} ORDER BY {order} LIMIT 2 OFFSET :page"

    @part(RESULTS)
    def window(self):
        return self.select([*self.outputs, f"RANK() OVER (ORDER BY {self.first}.n)"])

    @part(RESULTS)
    def union(self):
        source, alias = self.aliased()
        columns = ", ".join(f"{alias}.{self.column()}" for _ in self.outputs)
        condition = self.rng.choice([self.keyed, self.keyed, self.noise])(alias)
        union = self.rng.choice(["UNION", "UNION ALL"])
        return f"{self.rows()} {union} SELECT {columns} FROM {source} WHERE {condition}"


def generate_routes(rng, copies):
    """Returns `copies` routes for each part, a `table` route for each source, and the SQL for their views."""
    names = (f"q{n}" for n in itertools.count())
    queries = [Query(rng, next(names), wanted) for wanted in (SOURCES + FILTERS + JOINS + RESULTS) * copies]
    on_views = [Query(rng, next(names), wanted) for wanted in SOURCES]
    routes = [query.query_route() for query in queries] + [query.table_route() for query in on_views]
    return routes, [view for query in queries + on_views for view in query.views]


def value(rng, column):
    return "NULL" if rng.random() < 0.15 else repr(rng.choice(TAGS if column == "tag" else NUMBERS))


def row(rng, id):
    return f"({id}, {', '.join(value(rng, column) for column in ['a', 'b', 'n', 'tag', 'note'])})"


def change(rng, table):
    id, other = rng.sample(IDS, 2)
    column = rng.choice(["a", "a", "b", "b", "n", "n", "tag", "tag", "note"])
    return rng.choice(
        [
            *[f"UPDATE {table} SET {column} = {value(rng, column)} WHERE id = {id}"] * 5,
            *[f"REPLACE INTO {table} VALUES {row(rng, id)}"] * 2,
            f"INSERT IGNORE INTO {table} VALUES {row(rng, id)}, {row(rng, other)}",
            f"UPDATE {table} SET a = b, n = {value(rng, 'n')} WHERE id IN ({id}, {other})",
            f"UPDATE IGNORE {table} SET id = {other} WHERE id = {id}",
            f"DELETE FROM {table} WHERE id = {id}",
        ]
    )


def transaction(rng, tables):
    """The statements of a transaction that changes each of `tables`. A few are undone, or logged in part."""
    changes = [change(rng, table) for table in tables]
    if rng.random() < 0.1:
        changes += ["SAVEPOINT s", change(rng, tables[0]), "ROLLBACK TO s"]
    image = "MINIMAL" if rng.random() < 0.05 else "FULL"
    return [
        f"SET binlog_row_image = {image}",
        "BEGIN",
        *changes,
        "ROLLBACK" if rng.random() < 0.05 else "COMMIT",
    ]
