"""The web application. It has no MySQL or S3 client, and never writes to its cache."""

import json
import os
import secrets
import time
from pathlib import PurePath

from flask import Flask, redirect, render_template, request, session
from flask.typing import ResponseReturnValue
from pymemcache import MemcacheError, PooledClient
from werkzeug.security import check_password_hash, generate_password_hash

POSTERS_IN_A_ROW = 10
MAX_MEMBER = 2**63 - 1


def create_app() -> Flask:
    cache = PooledClient(os.environ["CACHE_ADDRESS"], connect_timeout=1, timeout=5)
    gateway = os.environ["GATEWAY_URL"]
    # Checked in place of an unknown member's hash, so that timing does not tell who is one.
    nobody = generate_password_hash(secrets.token_hex())

    app = Flask(__name__)
    app.config.update(SECRET_KEY=secrets.token_bytes(), SESSION_COOKIE_SAMESITE="Lax")
    app.add_template_filter(lambda poster: PurePath(poster).stem.replace("-", " ").title(), "film_title")

    @app.get("/")
    def home() -> ResponseReturnValue:
        if "member" not in session:
            return render_template("login.html")
        started = time.perf_counter()
        stored = cache.get(f"recs:{session['member']}")
        milliseconds = (time.perf_counter() - started) * 1000
        recs = json.loads(stored) if stored else {"rows": [], "posters": []}
        rows = [
            (heading, recs["posters"][n * POSTERS_IN_A_ROW :][:POSTERS_IN_A_ROW])
            for n, heading in enumerate(recs["rows"])
        ]
        return render_template("home.html", rows=rows, gateway=gateway, milliseconds=milliseconds)

    @app.get("/friends")
    def friends() -> ResponseReturnValue:
        if "member" not in session:
            return redirect("/", 303)
        viewings = json.loads(cache.get(f"friends:{session['member']}"))
        return render_template("friends.html", viewings=viewings, gateway=gateway)

    @app.post("/login")
    def login() -> ResponseReturnValue:
        member = request.form.get("member", 0, type=int)
        stored = cache.get(f"user:{member}") if 0 < member <= MAX_MEMBER else None
        matches = check_password_hash(stored.decode() if stored else nobody, request.form["password"])
        if not (stored and matches):
            return render_template("login.html", problem="Wrong member number or password."), 401
        session["member"] = member
        return redirect("/", 303)

    @app.post("/logout")
    def logout() -> ResponseReturnValue:
        session.clear()
        return redirect("/", 303)

    @app.errorhandler(MemcacheError)
    @app.errorhandler(OSError)
    def unavailable(error: Exception) -> ResponseReturnValue:
        app.logger.error("the cache or its origin failed: %r", error)
        return render_template("login.html", problem="The catalogue is out of reach. Try again soon."), 503

    return app
