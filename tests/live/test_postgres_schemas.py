"""Which schema of a database a store uses."""

import uuid

import psycopg
import pytest

from tests.support.stores import change, query
from turnstate import Runs, StoreError
from turnstate.store.postgres import Postgres
from turnstate.store.sql import SqlStore
from turnstate.testing import say

pytestmark = pytest.mark.live

AS_OF_AN_EARLIER_RELEASE = "COMMENT ON TABLE turnstate_format IS NULL"


def opened(url):
    """As a new process has it."""
    return SqlStore(lambda: Postgres(url))


def on_path(url, path):
    return f"{url}?options=-csearch_path%3D{path}"


def listed(url):
    return [run.run_id for run in Runs(opened(url)).find_sync()]


@pytest.fixture
def add(chat):
    chat.play([say("Fine.")])
    return lambda store, run_id: chat.agent(store=store).run_sync("Hi", run_id=run_id)


@pytest.fixture
def url(postgres_server, add):
    """A database with a store in `public`, and an empty schema."""
    add(opened(url := postgres_server.new_database()), "public")
    change(url, "CREATE SCHEMA tenant")
    return url


def test_a_path_that_goes_on_to_another_store_gets_its_own(url, add):
    add(opened(tenant := on_path(url, "tenant,public")), "tenant")
    assert (listed(tenant), listed(url)) == (["tenant"], ["public"])
    assert listed(f"{url}?schema=tenant&connect_timeout=9") == ["tenant"]


def test_so_does_a_role_with_a_schema_of_its_own(url, add):
    role = f"role_{uuid.uuid4().hex}"
    change(url, f"CREATE ROLE {role} IN ROLE pg_read_all_data; CREATE SCHEMA AUTHORIZATION {role}")
    add(opened(f"{url}?options=-crole%3D{role}"), "own")
    assert query(url, f"SELECT id FROM {role}.turnstate_runs") == [("own",)]


def test_a_store_is_still_found_once_its_role_has_a_schema(url):
    change(url, f"{AS_OF_AN_EARLIER_RELEASE}; CREATE SCHEMA turnstate")
    assert listed(url) == ["public"]


def test_a_store_that_this_url_may_have_used_is_neither_taken_nor_passed_over(url):
    change(url, AS_OF_AN_EARLIER_RELEASE)
    with pytest.raises(StoreError, match=r"no store in 'tenant'.* one in 'public'.*schema=NAME"):
        listed(tenant := on_path(url, "tenant,public"))
    assert listed(f"{tenant}&schema=public") == ["public"]
    assert listed(f"{tenant}&schema=tenant") == listed(tenant) == []


def test_nor_is_one_that_a_new_default_path_would_hide(url):
    change(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET search_path = tenant, public")
    with pytest.raises(StoreError, match="one in 'public'"):
        listed(url)


def test_a_missing_schema_is_no_way_into_the_next(url):
    for mistyped in (on_path(url, "tenat,public"), f"{url}?schema=tenat"):
        with pytest.raises(StoreError, match="no schema 'tenat'"):
            listed(mistyped)


def test_a_name_is_only_a_name(url, add):
    change(url, 'CREATE SCHEMA "A ""b"", {c}%s?"')
    add(opened(f"{url}?schema=A%20%22b%22,%20%7Bc%7D%25s%3F"), "odd")
    assert listed(on_path(url, "%22A%5C%20%22%22b%22%22,%5C%20%7Bc%7D%25s%3F%22")) == ["odd"]


def test_behind_pgbouncer_another_client_cannot_move_a_store(postgres_server, url, add):
    with (
        postgres_server.behind_pgbouncer(url) as pooled,
        psycopg.connect(pooled, autocommit=True, prepare_threshold=None) as other,
    ):
        add(public := opened(pooled), "before")
        add(tenant := opened(f"{pooled}?schema=tenant"), "tenant")
        other.execute("SET search_path = tenant")
        other.execute("CREATE TEMP TABLE turnstate_runs (id TEXT)")
        add(public, "after")
        assert [run.run_id for run in Runs(tenant).find_sync()] == ["tenant"]
        with pytest.raises(StoreError, match="this session has 'tenant'"):
            listed(pooled)
        assert listed(f"{pooled}?schema=public") == ["after", "before", "public"]
        assert other.execute("SHOW search_path").fetchone() == ("tenant",)
