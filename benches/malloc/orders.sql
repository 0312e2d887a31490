-- Loads, indexes, joins, changes and searches a table of orders.
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer TEXT, amount INTEGER, note TEXT);
WITH RECURSIVE number(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM number WHERE i < 300000)
INSERT INTO orders
SELECT i, printf('customer %d', i * 7919 % 30011), i * 104729 % 1000,
       json_object('item', i % 977, 'text', printf('%.*c', 10 + i * 31 % 150, 'x')) FROM number;
CREATE INDEX by_customer ON orders (customer, amount);
SELECT count(*), sum(length(notes)) FROM (SELECT group_concat(note) AS notes FROM orders GROUP BY customer);
SELECT json_extract(note, '$.item') AS item, sum(amount) FROM orders GROUP BY item ORDER BY 2 DESC, 1 LIMIT 3;
UPDATE orders SET note = replace(upper(note), 'X', 'yz') WHERE id % 3 = 0;
DELETE FROM orders WHERE amount < 300;
SELECT count(*) FROM orders AS a JOIN orders AS b USING (customer) WHERE a.amount > b.amount + 500;
SELECT sum(length(note)) FROM (SELECT DISTINCT note FROM orders ORDER BY note);
