"""The SQL that SQLite and PostgreSQL share.

What a store calls is one transaction's work. All of it is safe to repeat, since a commit can
succeed while its acknowledgement is lost.
"""
