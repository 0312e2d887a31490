# Builds, indexes and drops made-up documents.
use strict;
use warnings;

my ($seed, %index, @documents) = (1);
sub draw { $seed = ($seed * 1103515245 + 12345) % 2147483648; return ($seed >> 8) % shift }

for my $number (0 .. 29999) {
    my $text = join ' ', map { 'w' . draw(1 + draw(200000)) } 0 .. 5 + draw(60);
    my %counts;
    $counts{$_}++ for split / /, $text;
    push @{ $index{$_} }, $number for keys %counts;
    $documents[ draw(10000) ] = { text => $text, counts => \%counts };
}
my @common = sort { @{ $index{$b} } <=> @{ $index{$a} } or $a cmp $b } keys %index;
print scalar(@common), " @common[0 .. 4]\n";
