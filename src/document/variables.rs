//! `${NAME}` and `${NAME:-default}` in strings.

/// Looks up an environment variable.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Only `${...}` is special, since JSONPaths, SQL and passwords hold dollars of their own. `$${` is a literal `${`.
pub fn expand(text: &str, variables: Variables) -> Result<String, String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some(start) = rest.find("${") {
        let (before, from) = rest.split_at(start);
        expanded += before;
        if before.ends_with('$') {
            expanded.push('{');
            rest = &from[2..];
            continue;
        }
        let end = from.find('}').ok_or("a ${ is not closed; write ${NAME}, or $${ to keep it as text")?;
        expanded += &substitute(&from[..=end], variables)?;
        rest = &from[end + 1..];
    }
    Ok(expanded + rest)
}

fn substitute(reference: &str, variables: Variables) -> Result<String, String> {
    // As in a shell, a default also stands in for an empty value.
    let usable = |value: &String| !value.is_empty() || !reference.contains(":-");
    let lookup = |name: &str| variables(name).filter(usable).map(Some).ok_or(());
    shellexpand::env_with_context(reference, lookup).map(String::from).map_err(|error| {
        let name = error.var_name;
        if !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            format!("the variable {name} is not set; set it, or write ${{{name}:-default}}")
        } else {
            "write a variable as ${NAME} or ${NAME:-default}, or $${ to keep it as text".into()
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> Result<String, String> {
        expand(text, &|name| match name {
            "HOST" => Some("db".into()),
            "EMPTY" => Some(String::new()),
            "NESTED" => Some("${HOST}".into()),
            _ => None,
        })
    }

    #[test]
    fn references_are_replaced_once() {
        assert_eq!(expanded("${HOST}:${PORT:-3306}/${EMPTY}").unwrap(), "db:3306/");
        assert_eq!(expanded("${EMPTY:-a$b} ${HOST:-x} ${NESTED}").unwrap(), "a$b db ${HOST}");
    }

    #[test]
    fn other_dollars_are_text() {
        for text in ["$.posters[*]", "pa$$word", "$HOST", "a$", "col->>'$.name'"] {
            assert_eq!(expanded(text).unwrap(), text);
        }
        assert_eq!(expanded("price:$${amount}").unwrap(), "price:${amount}");
    }

    #[test]
    fn mistakes_name_the_variable_and_nothing_else() {
        assert!(expanded("x${MYSQL_URL}").unwrap_err().contains("MYSQL_URL is not set"));
        for text in ["pass${w!rd}", "pass${w!rd"] {
            assert!(!expanded(text).unwrap_err().contains("w!rd"));
        }
    }
}
